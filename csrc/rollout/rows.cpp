#include "rollout/rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/rng.h"
#include "core/threads.h"

namespace fastrl {
namespace {

// With a constant size, the copy is a single move.
template <class Size>
void copy_rows(const char* table, Size row_bytes, Rows rows, char* target) {
  for (Index r = 0; r < rows.count; ++r) {
    std::memcpy(target + r * row_bytes, table + rows[r] * row_bytes, row_bytes);
  }
}

}  // namespace

// Fisher-Yates. Scaling 64 random bits to the range leaves a bias below count / 2^64.
void shuffle(Index* indices, Index count, std::uint64_t key, std::uint64_t step) {
  RandomWords bits{};
  for (Index i = 0; i < count; ++i) {
    if (i % 2 == 0) bits = philox(key, step, std::uint32_t(i >> 33), std::uint32_t(i >> 1));
    const std::uint32_t* words = bits.word + 2 * (i % 2);
    const __uint128_t draw = std::uint64_t(words[0]) << 32 | words[1];
    std::swap(indices[i], indices[Index(draw * std::uint64_t(i + 1) >> 64)]);
  }
}

void gather(const char* table, Index row_bytes, Rows rows, char* target, int threads) {
  if (row_bytes == 0) return;
  constexpr Index kBytesPerTask = 1 << 18;
  const Index per_task = ceil_div(kBytesPerTask, row_bytes);
  parallel_for(ceil_div(rows.count, per_task), threads, [&](Index task) {
    const Rows share = rows.slice(task * per_task, per_task);
    char* start = target + task * per_task * row_bytes;
    if (row_bytes == 4) return copy_rows(table, std::integral_constant<Index, 4>{}, share, start);
    if (row_bytes == 8) return copy_rows(table, std::integral_constant<Index, 8>{}, share, start);
    copy_rows(table, row_bytes, share, start);
  });
}

}  // namespace fastrl
