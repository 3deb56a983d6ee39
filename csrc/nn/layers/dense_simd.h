// A dense layer on one tile. Fused: the bias and a ReLU with the matrix product, and a
// ReLU's derivative with the product of the layer after it.
//
// In a trained ReLU layer, many units are off for all of a tile's samples. Their gradient is zero,
// so the backward pass leaves them out of its products, which changes no result.
#pragma once

#include "core/tile.h"
#include "math/lanes.h"
#include "nn/layers/bfloat16_simd.h"
#include "nn/layers/binary_simd.h"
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

// A narrower layer's products are too short to repay packing their factors or listing their rows.
FASTRL_INLINE bool is_wide(const DenseTile& layer) {
  return least(layer.inputs, layer.outputs) >= 32;
}

inline void multiply_for(const DenseTile& layer, const PickedProduct& p, Index rows,
                         Index vectors) {
  if (layer.bfloat16_scratch && is_wide(layer)) {
    multiply_in_bfloat16(p, rows, vectors, layer.bfloat16_scratch);
  } else if (p.rows || p.terms) {
    multiply_in_panels(p, rows, vectors);
  } else if (rows == 1 && !p.add && !p.rectify && !p.gate) {
    multiply_one_row(p, vectors);
  } else {
    multiply(p, rows, vectors);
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
    const Product product{inputs, weights,     inputs, 1,     layer.x, kTileStride,
                          y,      kTileStride, bias,   false, is_relu};
    multiply_for(layer, {product}, outputs, ceil_div(count, kLanes));
  }
  if (is_relu || layer.activation == Activation::kNone) return;
  with_activation(layer.activation, [=](auto kind) {
    for (Index row = 0; row < count; row += kLanes) {
      const auto values = features(y, row);
      for (Index i = 0; i < outputs; ++i) values[i] = math::activate<kind()>(values[i]);
    }
  });
}

inline void through_activation(Activation activation, const float* y, Index outputs, Index count,
                               float* d_y) {
  if (activation == Activation::kNone) return;
  with_activation(activation, [=](auto kind) {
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
  through_activation(layer.activation, layer.y, outputs, layer.count, d.y);
}

// The units whose gradient is not zero for every sample. Without a list, they are all of them.
struct LiveUnits {
  Index count;
  const std::int32_t* list;
};

inline LiveUnits live_units(const DenseTile& layer, const float* d_y, std::int32_t* list) {
  if (layer.activation != Activation::kRelu || !is_wide(layer)) return {layer.outputs, nullptr};
  Index count = 0;
  for (Index unit = 0; unit < layer.outputs; ++unit, d_y += kTileStride) {
    Words bits{};
    FASTRL_UNROLLED for (Index row = 0; row < layer.count; row += kLanes) {
      bits |= load_as<Words>(d_y + row);
    }
    list[count] = std::int32_t(unit);
    count += math::any(bits != 0u);
  }
  return {count, count == layer.outputs ? nullptr : list};
}

inline void clear_dead_rows(LiveUnits live, Index units, Index width, float* matrix) {
  for (Index unit = 0, next = 0; live.list && unit < units; ++unit) {
    if (next < live.count && live.list[next] == unit) {
      ++next;
    } else {
      std::memset(matrix + unit * width, 0, width * sizeof(float));
    }
  }
}

// The parts of DenseGradients::scratch.
struct DenseScratch {
  Index stride;
  float* rows;    // [kTileRows, stride]: x or d_x, with the features along the lanes.
  float* ragged;  // [outputs, kLanes]
  std::int32_t* live_list;
  std::uint32_t* bits;

  DenseScratch(const DenseTile& layer, float* memory)
      : stride(padded_stride(layer.inputs)),
        rows(memory),
        ragged(rows + kTileRows * stride),
        live_list(reinterpret_cast<std::int32_t*>(ragged + layer.outputs * kLanes)),
        bits(reinterpret_cast<std::uint32_t*>(live_list + layer.outputs)) {}
};

// Whether the layer's two large products may be binary ones, and are large enough to repay tables.
FASTRL_INLINE bool is_binary(const DenseTile& layer, const DenseGradients& g, LiveUnits live) {
  return g.d_reader && is_wide(layer) && least(layer.count, live.count) >= 16;
}

// d_W = d_y x^T. This product sums over rows, so it needs x with its features along the lanes.
inline void weight_gradient(const DenseTile& layer, const DenseGradients& g, LiveUnits live,
                            const DenseScratch& scratch) {
  const Index inputs = layer.inputs, outputs = layer.outputs, count = layer.count;
  if (outputs <= 4) {
    return dot_features(layer.x, inputs, g.d_y, outputs, count,
                        {g.d_weights, 1, inputs, g.add_to_parameters});
  }
  if (!g.add_to_parameters) clear_dead_rows(live, outputs, inputs, g.d_weights);
  const Index whole = inputs / kLanes * kLanes, stride = scratch.stride;
  // The last inputs go the narrow way if they would fill at most half a vector.
  const Index narrow = inputs - whole <= kLanes / 2 ? inputs - whole : 0,
              transposed = inputs - narrow;
  dot_features(g.d_y, outputs, layer.x + whole * kTileStride, narrow, count,
               {g.d_weights + whole, inputs, 1, g.add_to_parameters});
  float *x_rows = scratch.rows, *ragged = scratch.ragged;
  for (Index row = 0; whole < transposed && row < count; ++row) {
    store(x_rows + row * stride + whole, Floats{});
  }
  tile_to_rows(layer.x, transposed, count, x_rows, stride);
  const PickedProduct product{{count, g.d_y, kTileStride, 1, x_rows, stride, g.d_weights, inputs,
                               nullptr, g.add_to_parameters},
                              live.list};
  if (is_binary(layer, g, live)) {
    bits_by_unit(product, live.count, layer.y, scratch.bits);
    multiply_binary({product, live.count, scratch.bits, g.reader_weights, g.d_reader},
                    whole / kLanes);
  } else {
    multiply_for(layer, product, live.count, whole / kLanes);
  }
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

// d_x = W^T d_y
inline void input_gradient(const DenseTile& layer, const DenseGradients& g, LiveUnits live,
                           const DenseScratch& scratch) {
  const Index inputs = layer.inputs, count = layer.count;
  if (!is_binary(layer, g, live) || g.first_x > 0 || g.add_to_x || inputs % kLanes) {
    const Index at = g.first_x * kTileStride;
    const Product product{live.count, layer.weights + g.first_x,
                          1,          inputs,
                          g.d_y,      kTileStride,
                          g.d_x + at, kTileStride,
                          nullptr,    g.add_to_x,
                          false,      g.x_is_rectified ? layer.x + at : nullptr};
    return multiply_for(layer, {product, nullptr, live.list}, inputs - g.first_x,
                        ceil_div(count, kLanes));
  }
  // The binary factor must be the left one, so this computes the transpose, d_y^T W.
  const PickedProduct product{{live.count, nullptr, 0, 0, layer.weights, inputs, scratch.rows,
                               scratch.stride, nullptr, false},
                              nullptr,
                              live.list};
  bits_by_sample(product, count, layer.y, scratch.bits);
  multiply_binary({product, count, scratch.bits, g.d_reader, g.reader_weights}, inputs / kLanes);
  rows_to_tile(scratch.rows, scratch.stride, inputs, {nullptr, 0, count}, g.d_x);
  if (g.x_is_rectified) through_activation(Activation::kRelu, layer.x, inputs, count, g.d_x);
}

// Lanes past the last row must be zero in d_y, and finite in x.
inline void dense_backward(const DenseTile& layer, const DenseGradients& g) {
  if (!g.is_through_activation)
    through_activation(layer.activation, layer.y, layer.outputs, layer.count, g.d_y);
  if (g.d_bias) {
    dot_strip<1>(g.d_y, layer.outputs, nullptr, layer.count, {g.d_bias, 1, 0, g.add_to_parameters});
  }
  const DenseScratch scratch(layer, g.scratch);
  const LiveUnits live = live_units(layer, g.d_y, scratch.live_list);
  if (g.d_weights) weight_gradient(layer, g, live, scratch);
  if (g.first_x < layer.inputs) input_gradient(layer, g, live, scratch);
}

}  // namespace fastrl::FASTRL_ISA
