// Elementwise work on one tile. Fused: an activation function and its derivative.
#pragma once

#include "core/tile.h"

namespace fastrl::FASTRL_ISA {

// Calls body(at) for each vector of a tile's first `width` features.
template <class Body>
FASTRL_INLINE void each_vector(Index width, Index count, const Body& body) {
  for (Index i = 0; i < width; ++i) {
    for (Index at = i * kTileStride, end = at + count; at < end; at += kLanes) body(at);
  }
}

template <Function Kind>
void apply_function(float coefficient, Index width, Index count, const float* x, float* y,
                    float* derivatives) {
  for (Index row = 0; row < count; row += kLanes) {
    for (Index at = row; at < width * kTileStride; at += kTileStride) {
      Floats derivative;
      store(y + at, math::with_derivative<Kind>(load(x + at), coefficient, derivative));
      store(derivatives + at, derivative);
    }
  }
}

inline void elementwise_forward(Function function, float coefficient, Index width, Index count,
                                const float* x, float* y, float* derivatives) {
  using F = Function;
  static constexpr decltype(&apply_function<F::kTanh>) in_order_of_the_enum[] = {
      apply_function<F::kTanh>,      apply_function<F::kSigmoid>, apply_function<F::kRelu>,
      apply_function<F::kLeakyRelu>, apply_function<F::kElu>,     apply_function<F::kGelu>,
      apply_function<F::kTanhGelu>,  apply_function<F::kSilu>,    apply_function<F::kHardTanh>,
      apply_function<F::kLogOfRoot>};
  in_order_of_the_enum[int(function)](coefficient, width, count, x, y, derivatives);
}

inline void multiply_tiles(Index width, Index count, const float* a, const float* b, float* target,
                           bool add) {
  each_vector(width, count, [=](Index at) {
    store(target + at, load(a + at) * load(b + at) + (add ? load(target + at) : Floats{}));
  });
}

inline void scale_into_tile(Index width, Index count, float scale, const float* source,
                            float* target, bool add) {
  each_vector(width, count, [=](Index at) {
    store(target + at, scale * load(source + at) + (add ? load(target + at) : Floats{}));
  });
}

}  // namespace fastrl::FASTRL_ISA
