#include "core/isa.h"

#include <atomic>

#include "core/kernels.h"

namespace fastrl {

// clang-format off
namespace baseline { extern const Kernels table; }
namespace neon { extern const Kernels table; }
namespace portable512 { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace avx512 { extern const Kernels table; }
// clang-format on

namespace {

std::vector<const Kernels*> usable_tables() {
  std::vector<const Kernels*> tables;
#ifdef FASTRL_HAS_PORTABLE512
  tables.push_back(&portable512::table);
#endif
#ifdef FASTRL_HAS_BASELINE
  tables.push_back(&baseline::table);
#endif
#ifdef FASTRL_HAS_NEON
  tables.push_back(&neon::table);
#endif
#ifdef FASTRL_HAS_AVX2
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return tables;
  tables.push_back(&avx2::table);
#endif
#ifdef FASTRL_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    tables.push_back(&avx512::table);
  }
#endif
  return tables;
}

std::atomic<const Kernels*> selected{usable_tables().back()};

}  // namespace

const Kernels& kernels() { return *selected.load(std::memory_order_relaxed); }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* table : usable_tables()) names.emplace_back(table->name);
  return names;
}

bool has_bfloat16() {
#ifdef FASTRL_HAS_AVX512
  return &kernels() == &avx512::table && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void select_isa(const std::string& name) {
  std::string choices;
  for (const Kernels* table : usable_tables()) {
    if (name == table->name) {
      selected = table;
      return;
    }
    choices += (choices.empty() ? "" : ", ") + std::string(table->name);
  }
  fail("instruction set '", name, "' is not available on this machine, which runs: ", choices);
}

}  // namespace fastrl
