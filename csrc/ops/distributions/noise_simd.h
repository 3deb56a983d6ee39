// The noise of `draw_row` in core/rng.h for a whole tile, with the rows along the lanes. The
// normals differ from that function's only by rounding.
#pragma once

#include "core/rng.h"
#include "core/tile.h"
#include "math/lanes.h"

namespace fastrl::FASTRL_ISA {

// sin(2 pi t) for t from -1/4 to 1/4, by its Taylor series.
FASTRL_INLINE Floats sine_of_turns(Floats t) {
  const Floats x = 6.28318530718f * t;
  return x * math::polynomial(x * x, 1.0, -1 / 6.0, 1 / 120.0, -1 / 5040.0, 1 / 362880.0,
                              -1 / 39916800.0);
}

// Box-Muller: two independent standard normals from two uniforms.
FASTRL_INLINE std::pair<Floats, Floats> normal_pair(Floats for_radius, Floats for_angle) {
  const Floats radius = math::sqrt(-2.0f * math::log(for_radius));
  // The angle, in turns from -1/2 to 1/2, is folded into the range of the series.
  const Floats turns = for_angle - math::round(for_angle), size = math::abs(turns);
  const Floats cosine = sine_of_turns(0.25f - size);
  const Floats sine = sine_of_turns(math::at_most(size, 0.5f - size));
  return {radius * cosine, radius * (turns < 0.0f ? -sine : sine)};
}

inline void draw_tile(Noise noise, std::uint64_t step, Index count, Index normals, float* tile) {
  for (Index row = 0; row < count; row += kLanes) {
    for (Index first = 0; first == 0 || first < normals; first += 4) {
      float uniforms[4][kLanes];
      // Compilers vectorise this loop, as long as they have not unrolled it.
      _Pragma("GCC unroll 1") for (std::uint32_t lane = 0; lane < kLanes; ++lane) {
        const std::uint32_t stream = noise.first_stream + std::uint32_t(row) + lane;
        const RandomWords bits = philox(noise.key, step, stream, std::uint32_t(first / 4));
        for (int i = 0; i < 4; ++i) uniforms[i][lane] = to_uniform(bits.word[i]);
      }
      if (normals == 0) store(tile + row, load(uniforms[0]));
      for (Index i = 0; i < 4 && first + i < normals; i += 2) {
        const auto [even, odd] = normal_pair(load(uniforms[i]), load(uniforms[i + 1]));
        store(tile + (first + i) * kTileStride + row, even);
        if (first + i + 1 < normals) store(tile + (first + i + 1) * kTileStride + row, odd);
      }
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
