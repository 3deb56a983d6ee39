// A dense layer's products where one side is narrow, so that the general product of gemm_simd.h
// would leave most lanes idle.
#pragma once

#include "core/tile.h"
#include "nn/layers/gemm_simd.h"

namespace fastrl::FASTRL_ISA {

using Quad = VectorOf<float, 4>::type;
constexpr Index kQuads = kLanes / 4;

// The sum of the lanes of each of four vectors.
FASTRL_INLINE Quad sum_lanes_of_four(Floats (&v)[4]) {
  transpose_quads(v);
  const Floats sums = (v[0] + v[1]) + (v[2] + v[3]);
  Quad quads[kQuads], total{};
  std::memcpy(quads, &sums, sizeof(sums));
  for (const Quad& quad : quads) total += quad;
  return total;
}

// Where the entry for feature i of the wide tile and feature j of the narrow one goes.
struct DotProducts {
  float* values;
  Index wide_stride, narrow_stride;
  bool add;
};

// Sums wide[i] * narrow[j] over the samples, for `Wide` by `Narrow` features. The samples stay
// along the lanes, so neither tile needs a transpose. A null `narrow` is a single feature of ones.
template <int Wide, int Narrow, class NarrowTile>
FASTRL_INLINE void dot_block(const float* wide, NarrowTile narrow, Index count, float* target,
                             const DotProducts& out) {
  Floats sums[Narrow][4];
  FASTRL_UNROLLED for (int i = 0; i < 4 * Narrow; ++i) sums[i / 4][i % 4] = Floats{};
  for (Index row = 0; row < count; row += kLanes) {
    FASTRL_UNROLLED for (int i = 0; i < Wide; ++i) {
      const Floats values = load(wide + i * kTileStride + row);
      if constexpr (std::is_null_pointer_v<NarrowTile>) {
        sums[0][i] += values;
      } else {
        FASTRL_UNROLLED for (int j = 0; j < Narrow; ++j) {
          sums[j][i] += values * load(narrow + j * kTileStride + row);
        }
      }
    }
  }
  FASTRL_UNROLLED for (int j = 0; j < Narrow; ++j, target += out.narrow_stride) {
    const Quad totals = sum_lanes_of_four(sums[j]);
    if (Wide == 4 && out.wide_stride == 1) {
      store(target, out.add ? totals + load_as<Quad>(target) : totals);
      continue;
    }
    FASTRL_UNROLLED for (int i = 0; i < Wide; ++i) {
      float& entry = target[i * out.wide_stride];
      entry = out.add ? totals[i] + entry : totals[i];
    }
  }
}

template <int Narrow, class NarrowTile>
void dot_strip(const float* wide, Index width, NarrowTile narrow, Index count,
               const DotProducts& given) {
  const DotProducts out = given;
  float* target = out.values;
  for (; width >= 4; width -= 4, wide += 4 * kTileStride, target += 4 * out.wide_stride) {
    dot_block<4, Narrow>(wide, narrow, count, target, out);
  }
  for (; width > 0; --width, wide += kTileStride, target += out.wide_stride) {
    dot_block<1, Narrow>(wide, narrow, count, target, out);
  }
}

inline void dot_features(const float* wide, Index width, const float* narrow, Index narrow_width,
                         Index count, DotProducts out) {
  for (; narrow_width >= 2; narrow_width -= 2) {
    dot_strip<2>(wide, width, narrow, count, out);
    narrow += 2 * kTileStride;
    out.values += 2 * out.narrow_stride;
  }
  if (narrow_width == 1) dot_strip<1>(wide, width, narrow, count, out);
}

// A product with a single row of C, as for a critic's value. Each sum is split into four chains,
// because one chain would wait for the multiply-add's latency at every term.
inline void multiply_one_row(const Product& shared, Index vectors) {
  const Product p = shared;
  const auto columns = [&](Index column, auto width) __attribute__((always_inline)) {
    Floats sums[4][width()]{};
    const auto add_term = [&](Index k, int chain) __attribute__((always_inline)) {
      const float* b = p.b + k * p.b_stride + column;
      for (int j = 0; j < width(); ++j)
        sums[chain][j] += p.a[k * p.a_depth_stride] * load(b + j * kLanes);
    };
    Index k = 0;
    for (; k + 4 <= p.depth; k += 4) {
      FASTRL_UNROLLED for (int chain = 0; chain < 4; ++chain) add_term(k + chain, chain);
    }
    for (; k < p.depth; ++k) add_term(k, 0);
    for (int j = 0; j < width(); ++j) {
      const Floats sum = (sums[0][j] + sums[1][j]) + (sums[2][j] + sums[3][j]);
      store(p.c + column + j * kLanes, p.row_bias ? sum + *p.row_bias : sum);
    }
  };
  Index done = 0;
  for (; done + 2 <= vectors; done += 2) columns(done * kLanes, std::integral_constant<int, 2>{});
  if (done < vectors) columns(done * kLanes, std::integral_constant<int, 1>{});
}

// W x + b for the four samples from `row` on, with the outputs along the lanes. It adds in the same
// order as the general product, so a sample gets the same bits from both.
inline void multiply_four_samples(const DenseTile& shared, Index row) {
  const DenseTile layer = shared;
  for (Index first = 0; first < layer.outputs; first += 2 * kLanes) {
    Floats sums[2][4];
    FASTRL_UNROLLED for (int i = 0; i < 8; ++i) {
      sums[i / 4][i % 4] = layer.bias ? load(layer.bias + first + i / 4 * kLanes) : Floats{};
    }
    const float *weights = layer.transposed_weights + first, *x = layer.x + row;
    for (Index left = layer.inputs; left > 0; --left, weights += layer.outputs, x += kTileStride) {
      FASTRL_UNROLLED for (int i = 0; i < 8; ++i) {
        sums[i / 4][i % 4] += broadcast(x[i % 4]) * load(weights + i / 4 * kLanes);
      }
    }
    FASTRL_UNROLLED for (int v = 0; v < 2; ++v) {
      float* const y = layer.y + (first + v * kLanes) * kTileStride + row;
      transpose_quads(sums[v]);
      FASTRL_UNROLLED for (int i = 0; i < 4; ++i) {
        const bool is_relu = layer.activation == Activation::kRelu;
        store_quads([&](Index quad) { return y + (4 * quad + i) * kTileStride; },
                    is_relu ? math::at_least(sums[v][i], Floats{}) : sums[v][i]);
      }
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
