#include "envs/user_env.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace fastrl::envs {
namespace {

// The words of a `Pcg64`. NumPy's distributions draw raw bits, which that class does not hand out.
struct Pcg64Words {
  std::uint64_t state[2], increment[2];
  std::uint32_t spare, has_spare;
};
static_assert(sizeof(Pcg64Words) == sizeof(Pcg64));

__uint128_t join(std::uint64_t high, std::uint64_t low) { return __uint128_t(high) << 64 | low; }

std::uint64_t next_uint64(Pcg64Words* g) {
  const __uint128_t multiplier = join(0x2360ED051FC65DA4, 0x4385DF649FCCF645);
  const __uint128_t state =
      join(g->state[0], g->state[1]) * multiplier + join(g->increment[0], g->increment[1]);
  g->state[0] = std::uint64_t(state >> 64);
  g->state[1] = std::uint64_t(state);
  const std::uint64_t folded = g->state[0] ^ g->state[1], turn = g->state[0] >> 58;
  return folded >> turn | folded << (-turn & 63);
}

std::uint32_t next_uint32(Pcg64Words* g) {
  g->has_spare = !g->has_spare;
  if (!g->has_spare) return g->spare;
  const std::uint64_t both = next_uint64(g);
  g->spare = std::uint32_t(both >> 32);
  return std::uint32_t(both);
}

double next_double(Pcg64Words* g) { return double(next_uint64(g) >> 11) * 0x1p-53; }

// NumPy's `bitgen_t`, from numpy/random/bitgen.h.
struct BitGenerator {
  Pcg64Words* state;
  std::uint64_t (*next_uint64)(Pcg64Words*);
  std::uint32_t (*next_uint32)(Pcg64Words*);
  double (*next_double)(Pcg64Words*);
  std::uint64_t (*next_raw)(Pcg64Words*);
};

}  // namespace

UserEnv::UserEnv(Function function, const void* shared, const Kind& descriptor,
                 std::vector<Interval> action_bounds, double* actions, Index* failures, Index envs)
    : function_(function),
      shared_(shared),
      descriptor_(descriptor),
      action_bounds_(std::move(action_bounds)),
      actions_(actions),
      failures_(failures),
      backups_(envs * descriptor.record_bytes) {}

void UserEnv::clip_actions(const float* actions, Rows rows) {
  const Index size = descriptor_.action_size;
  for (Index r = 0; r < rows.count; ++r) {
    for (Index i = 0, at = rows[r] * size; i < size; ++i, ++at) {
      const auto [low, high] = action_bounds_[i];
      actions_[at] = std::min(std::max(double(actions[at]), low), high);
    }
  }
}

void UserEnv::take_classes(const Index* classes, Rows rows) {
  for (Index r = 0; r < rows.count; ++r) actions_[rows[r]] = double(classes[rows[r]]);
}

void UserEnv::run(Call call, const CopyTables& tables, Rows rows) {
  const Index bytes = descriptor_.record_bytes;
  for (Index r = 0; r < rows.count; ++r) {
    const Index env = rows[r];
    char* record = static_cast<char*>(tables.records) + env * bytes;
    char* backup = backups_.data() + env * bytes;
    double outcome[2] = {};
    if (!failures_[env]) {
      std::memcpy(backup, record, bytes);
      Pcg64Words words;
      std::memcpy(&words, record, sizeof(words));
      BitGenerator generator{&words, next_uint64, next_uint32, next_double, next_uint64};
      if (function_(call, record + sizeof(RecordHeader), shared_, &generator,
                    actions_ + env * descriptor_.action_size,
                    tables.observations + env * descriptor_.observation_size, outcome)) {
        failures_[env] = call;
        std::memcpy(record, backup, bytes);
      } else {
        std::memcpy(record, &words, sizeof(words));
      }
    }
    if (failures_[env]) {
      tables.rewards[env] = std::numeric_limits<double>::quiet_NaN();
    } else if (call == kStep) {
      tables.rewards[env] = outcome[0];
      tables.terminated[env] = outcome[1] != 0;
    }
  }
}

}  // namespace fastrl::envs
