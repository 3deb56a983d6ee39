// Counter-based randomness: Philox4x32-10 (Salmon et al. 2011). A draw depends on its
// coordinates alone, so it is the same for any thread count or order of evaluation.
#pragma once

#include <cmath>

#include "core/common.h"

namespace fastrl {

struct RandomWords {
  std::uint32_t word[4];
};

// The RNG streams of a batch: row r draws from stream `first_stream + r`. Each rank's streams
// follow those of the rank before it.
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

// Writes one row's noise at one step to `draws`, `stride` apart: `normals` standard normals, or one
// uniform if `normals` is zero.
FASTRL_INLINE void draw_row(Noise noise, std::uint64_t step, Index row, Index normals, float* draws,
                            Index stride) {
  const std::uint32_t stream = noise.first_stream + std::uint32_t(row);
  if (normals == 0) *draws = to_uniform(philox(noise.key, step, stream, 0).word[0]);
  for (Index first = 0; first < normals; first += 4) {
    const RandomWords bits = philox(noise.key, step, stream, std::uint32_t(first / 4));
    for (int i = 0; i < 4 && first + i < normals; i += 2) {
      float pair[2];
      to_normals(bits.word[i], bits.word[i + 1], pair);
      draws[(first + i) * stride] = pair[0];
      if (first + i + 1 < normals) draws[(first + i + 1) * stride] = pair[1];
    }
  }
}

}  // namespace fastrl
