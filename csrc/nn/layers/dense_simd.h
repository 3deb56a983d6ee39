// A dense layer on one tile. Fused: the bias and a ReLU with the matrix product, and a
// ReLU's derivative with the product of the layer after it.
#pragma once

#include "core/tile.h"
#include "nn/layers/gemm_simd.h"
#include "nn/layers/narrow_simd.h"

namespace fastrl::FASTRL_ISA {

template <class Body>
FASTRL_INLINE void with_activation(Activation kind, const Body& body) {
  switch (kind) {
    case Activation::kNone:
      return body(std::integral_constant<Activation, Activation::kNone>{});
    case Activation::kTanh:
      return body(std::integral_constant<Activation, Activation::kTanh>{});
    case Activation::kRelu:
      return body(std::integral_constant<Activation, Activation::kRelu>{});
    case Activation::kElu:
      return body(std::integral_constant<Activation, Activation::kElu>{});
  }
}

// y = activation(W x + b)
inline void dense_forward(const DenseTile& layer) {
  const Index inputs = layer.inputs, outputs = layer.outputs, count = layer.count;
  const float *weights = layer.weights, *bias = layer.bias;
  float* const y = layer.y;
  const bool is_relu = layer.activation == Activation::kRelu;
  if (layer.transposed_weights && kLanes > 4 && count <= kLanes / 2) {
    for (Index row = 0; row < count; row += 4) multiply_four_samples(layer, row);
  } else {
    multiply(
        {inputs, weights, inputs, 1, layer.x, kTileStride, y, kTileStride, bias, false, is_relu},
        outputs, ceil_div(count, kLanes));
  }
  if (is_relu || layer.activation == Activation::kNone) return;
  with_activation(layer.activation, [=](auto kind) {
    for (Index row = 0; row < count; row += kLanes) {
      const auto values = features(y, row);
      for (Index i = 0; i < outputs; ++i) values[i] = math::activate<kind()>(values[i]);
    }
  });
}

inline void through_activation(const DenseTile& layer, float* d_y) {
  if (layer.activation == Activation::kNone) return;
  const Index outputs = layer.outputs, count = layer.count;
  const float* const y = layer.y;
  with_activation(layer.activation, [=](auto kind) {
    for (Index i = 0; i < outputs; ++i) {
      for (Index at = i * kTileStride, end = at + count; at < end; at += kLanes) {
        store(d_y + at, math::activation_gradient<kind()>(load(y + at), load(d_y + at)));
      }
    }
  });
}

// d_y = activation'(y) (d_W x + d_b + W d_x)
inline void dense_tangent(const DenseTile& layer, const Tangents& d) {
  const Index inputs = layer.inputs, outputs = layer.outputs;
  const Index vectors = ceil_div(layer.count, kLanes), depth = d.weights ? inputs : 0;
  multiply({depth, d.weights, depth, 1, layer.x, kTileStride, d.y, kTileStride, d.bias, false},
           outputs, vectors);
  if (d.x) {
    multiply({inputs, layer.weights, inputs, 1, d.x, kTileStride, d.y, kTileStride, nullptr, true},
             outputs, vectors);
  }
  through_activation(layer, d.y);
}

// d_W = d_y x^T. This product sums over rows, so it needs x with its features along the lanes.
inline void weight_gradient(const DenseTile& layer, const DenseGradients& g) {
  const Index inputs = layer.inputs, outputs = layer.outputs, count = layer.count;
  if (outputs <= 4) {
    return dot_features(layer.x, inputs, g.d_y, outputs, count,
                        {g.d_weights, 1, inputs, g.add_to_parameters});
  }
  const Index whole = inputs / kLanes * kLanes, stride = round_up(inputs, kMaxLanes) | kMaxLanes;
  // The last inputs go the narrow way if they would fill at most half a vector.
  const Index narrow = inputs - whole <= kLanes / 2 ? inputs - whole : 0,
              transposed = inputs - narrow;
  dot_features(g.d_y, outputs, layer.x + whole * kTileStride, narrow, count,
               {g.d_weights + whole, inputs, 1, g.add_to_parameters});
  float *x_rows = g.scratch, *ragged = x_rows + kTileRows * stride;
  for (Index row = 0; whole < transposed && row < count; ++row) {
    store(x_rows + row * stride + whole, Floats{});
  }
  tile_to_rows(layer.x, transposed, count, x_rows, stride);
  multiply({count, g.d_y, kTileStride, 1, x_rows, stride, g.d_weights, inputs, nullptr,
            g.add_to_parameters},
           outputs, whole / kLanes);
  if (whole == transposed) return;
  // A vector store of the last columns would run into the next row of weights.
  multiply({count, g.d_y, kTileStride, 1, x_rows + whole, stride, ragged, kLanes, nullptr, false},
           outputs, 1);
  for (Index column = whole; column < inputs; ++column) {
    for (Index i = 0; i < outputs; ++i) {
      float& target = g.d_weights[i * inputs + column];
      target = ragged[i * kLanes + column - whole] + (g.add_to_parameters ? target : 0.0f);
    }
  }
}

// Lanes past the last row must be zero in d_y, and finite in x.
inline void dense_backward(const DenseTile& layer, const DenseGradients& g) {
  if (!g.is_through_activation) through_activation(layer, g.d_y);
  if (g.d_bias) {
    dot_strip<1>(g.d_y, layer.outputs, nullptr, layer.count, {g.d_bias, 1, 0, g.add_to_parameters});
  }
  if (g.d_weights) weight_gradient(layer, g);
  if (g.first_x >= layer.inputs) return;
  multiply({layer.outputs, layer.weights + g.first_x, 1, layer.inputs, g.d_y, kTileStride,
            g.d_x + g.first_x * kTileStride, kTileStride, nullptr, g.add_to_x, false,
            g.x_is_rectified ? layer.x + g.first_x * kTileStride : nullptr},
           layer.inputs - g.first_x, ceil_div(layer.count, kLanes));
}

}  // namespace fastrl::FASTRL_ISA
