// The forward and backward passes of one tile through the native network, and the reduction of many
// tiles to one gradient.
#pragma once

#include <algorithm>

#include "core/threads.h"
#include "nn/mlp.h"

namespace fastrl {

// One thread's workspace. It runs tiles through the layers that the chosen heads need.
class Mlp::Pass {
 public:
  Pass(const Mlp& mlp, const Kernels& simd, unsigned heads)
      : mlp_(mlp), simd_(simd), heads_(heads) {
    thread_local AlignedBuffer<float> memory;
    values_ = memory.reserve(2 * mlp.tile_size() + mlp.scratch_size_);
    gradients_ = values_ + mlp.tile_size();
    scratch_ = gradients_ + mlp.tile_size();
  }

  const Kernels& simd() const { return simd_; }
  float* output(int head) const { return values_ + offset(mlp_.heads_[head]); }
  float* output_gradient(int head) const { return gradients_ + offset(mlp_.heads_[head]); }
  float* input_gradient() const { return gradients_; }
  float* scratch() const { return scratch_; }

  // Makes the pass keep the activations of `count` rows in `values`, which has tile_size() floats.
  void keep_values_in(float* values, Index count) {
    values_ = values;
    count_ = count;
  }

  void forward(const float* inputs, Rows rows) {
    const Index width = mlp_.input_size_;
    const InputScaling& scaling = mlp_.scaling_;
    const RowLayout& row = mlp_.row_;
    count_ = rows.count;
    simd_.f32.rows_to_tile(inputs, row.size, width, rows, values_);
    if (scaling.shift) {
      simd_.scale_tile(values_, width, count_, scaling.shift, scaling.scale, scaling.limit);
    }
    for (const Layer& layer : mlp_.layers_) {
      if (layer.heads & heads_) simd_.dense_forward(dense(layer));
    }
    if (!row.mask_size || !(heads_ & 1u << kPolicyHead)) return;
    simd_.f32.rows_to_tile(inputs + row.first_mask, row.size, row.mask_size, rows, scratch_);
    simd_.mask_tile(output(kPolicyHead), row.mask_size, count_, scratch_);
  }

  void write_outputs(const PerHead<float*>& tables, Rows rows) const {
    for (int head = 0; head < kHeadCount; ++head) {
      float* table = tables[head];
      if (!table) continue;
      const Index width = mlp_.head_size(head);
      const float* tile = output(head);
      if (!rows.indices)
        simd_.f32.tile_to_rows(tile, width, rows.count, table + rows.first * width, width);
      for (Index r = 0; rows.indices && r < rows.count; ++r) {
        for (Index i = 0; i < width; ++i) table[rows[r] * width + i] = tile[i * kTileStride + r];
      }
    }
  }

  void read_output_gradients(const PerHead<float*>& tables, Rows rows) const {
    for (int head = 0; head < kHeadCount; ++head) {
      if (!tables[head]) continue;
      const Index width = mlp_.head_size(head);
      simd_.f32.rows_to_tile(tables[head], width, width, rows, output_gradient(head));
    }
  }

  // Forward-mode differentiation: sets each output's gradient buffer to that output's derivative
  // along `direction`, a vector in parameter space.
  void tangent(const float* direction) const {
    for (const Layer& layer : mlp_.layers_) {
      if (!(layer.heads & heads_)) continue;
      float* own = gradients_ + layer.first_feature * kTileStride;
      if (layer.source == LayerSpec::kConstant) {
        std::fill_n(own, layer.outputs * kTileStride, 0.0f);
        continue;
      }
      const float* of_source = layer.source >= 0 ? gradients_ + offset(layer.source) : nullptr;
      simd_.dense_tangent(dense(layer), direction + layer.first_parameter, of_source, own);
    }
  }

  // `d_parameters` may be null. The inputs get their gradient from `first_input` on.
  void backward(float* d_parameters, bool add, Index first_input) const {
    const std::vector<Layer>& layers = mlp_.layers_;
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
      if (layer->source == LayerSpec::kConstant) continue;
      float* d_own = d_parameters ? d_parameters + layer->first_parameter : nullptr;
      if (!(layer->heads & heads_)) {
        if (d_own && !add) std::fill_n(d_own, layer->outputs * (layer->inputs + 1), 0.0f);
        continue;
      }
      const Index first_x = layer->source >= 0 ? 0 : first_input;
      const bool is_rectified =
          layer->source >= 0 && layers[layer->source].activation == Activation::kRelu;
      const bool sibling_went_first = std::any_of(layers.rbegin(), layer, [&](const Layer& other) {
        return other.source == layer->source && (other.heads & heads_);
      });
      simd_.dense_backward(dense(*layer), {gradients_ + layer->first_feature * kTileStride, d_own,
                                           add, gradients_ + offset(layer->source), first_x,
                                           sibling_went_first, is_rectified, scratch_});
    }
  }

 private:
  // The inputs come first in the workspace.
  Index offset(int layer) const {
    return layer < 0 ? 0 : mlp_.layers_[layer].first_feature * kTileStride;
  }

  DenseTile dense(const Layer& layer) const {
    const float* table = layer.source == LayerSpec::kConstant ? mlp_.constants_ : mlp_.parameters_;
    return {layer.inputs,
            layer.outputs,
            count_,
            layer.activation,
            table + layer.first_parameter,
            values_ + offset(layer.source),
            values_ + layer.first_feature * kTileStride};
  }

  const Mlp& mlp_;
  const Kernels& simd_;
  unsigned heads_;
  Index count_ = 0;
  float *values_, *gradients_, *scratch_;
};

template <class Visit>
void Mlp::for_each_tile(Rows rows, unsigned heads, int threads, const Visit& visit) const {
  const Kernels& simd = kernels();
  const Index tiles = ceil_div(rows.count, kTileRows);
  const Index parts = gradient_parts(rows.count, parameter_count_);
  parallel_for(parts, threads, [&](Index part) {
    Pass pass(*this, simd, heads);
    const Index first = tiles * part / parts, last = tiles * (part + 1) / parts;
    for (Index tile = first; tile < last; ++tile) {
      visit(pass, Tile{part, tile, tile == first, rows.slice(tile * kTileRows, kTileRows)});
    }
  });
}

template <class Seed>
void Mlp::differentiate(Rows rows, unsigned heads, float* d_inputs, int threads, const Seed& seed) {
  constexpr Index kReductionBlock = 4096;
  const std::lock_guard lock(gradient_mutex_);
  const Kernels& simd = kernels();
  const Index parts = gradient_parts(rows.count, parameter_count_);
  const Index stride = round_up(parameter_count_, kMaxLanes);
  float* partial = partial_gradients_.reserve((parts - 1) * stride);

  for_each_tile(rows, heads, threads, [&](Pass& pass, const Tile& tile) {
    seed(pass, tile);
    float* d_parameters = tile.part == 0 ? gradients_ : partial + (tile.part - 1) * stride;
    pass.backward(d_parameters, !tile.begins_part, d_inputs ? 0 : input_size_);
    if (!d_inputs) return;
    simd.f32.tile_to_rows(pass.input_gradient(), input_size_, tile.rows.count,
                          d_inputs + tile.rows.first * input_size_, input_size_);
  });
  if (parts == 1) return;
  parallel_for(ceil_div(parameter_count_, kReductionBlock), threads, [&](Index block) {
    const Index start = block * kReductionBlock;
    const Index size = least(kReductionBlock, parameter_count_ - start);
    for (Index part = 1; part < parts; ++part) {
      simd.add(gradients_ + start, partial + (part - 1) * stride + start, size);
    }
  });
}

}  // namespace fastrl
