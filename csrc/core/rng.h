// Counter-based randomness: Philox4x32-10 (Salmon et al. 2011). A draw depends on its
// coordinates alone, so it is the same for any thread count or order of evaluation.
#pragma once

#include <cmath>

#include "core/common.h"

namespace fastrl {

struct RandomWords {
  std::uint32_t word[4];
};

// Where the rows of a table draw from. Each rank's rows follow on from those of the rank before.
struct Noise {
  std::uint64_t key;
  std::uint32_t first_stream;
};

FASTRL_INLINE RandomWords philox(std::uint64_t key, std::uint64_t step, std::uint32_t stream,
                                 std::uint32_t block) {
  std::uint32_t key0 = std::uint32_t(key), key1 = std::uint32_t(key >> 32);
  RandomWords state{{std::uint32_t(step), std::uint32_t(step >> 32), stream, block}};
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t(0xD2511F53u) * state.word[0];
    const std::uint64_t second = std::uint64_t(0xCD9E8D57u) * state.word[2];
    state = {{std::uint32_t(second >> 32) ^ state.word[1] ^ key0, std::uint32_t(second),
              std::uint32_t(first >> 32) ^ state.word[3] ^ key1, std::uint32_t(first)}};
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return state;
}

// Strictly between 0 and 1.
FASTRL_INLINE float to_uniform(std::uint32_t word) { return (float(word >> 9) + 0.5f) * 0x1p-23f; }

// Box-Muller: two independent standard normals.
FASTRL_INLINE void to_normals(std::uint32_t word0, std::uint32_t word1, float* normals) {
  const float radius = sqrtf(-2.0f * logf(to_uniform(word0)));
  const float angle = 6.28318530718f * to_uniform(word1);
  normals[0] = radius * cosf(angle);
  normals[1] = radius * sinf(angle);
}

}  // namespace fastrl
