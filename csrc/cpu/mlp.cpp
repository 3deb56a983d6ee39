#include "cpu/mlp.h"

#include <algorithm>

#include "core/threads.h"

namespace fastrl {
namespace {

constexpr Index kMaxWidth = Index(1) << 24;
constexpr Index kMaxGradientParts = 32;
constexpr Index kPartialGradientBudget = Index(1) << 26;  // floats
constexpr Index kReductionBlock = 4096;
constexpr Index kForwardRowsPerTask = 2 * kTileRows;

template <class Pointer>
unsigned heads_of(const PerHead<Pointer>& tables) {
  unsigned heads = 0;
  for (int head = 0; head < kHeadCount; ++head) heads |= tables[head] ? 1u << head : 0;
  return heads;
}

}  // namespace

// One thread's tiles, and their way through the layers that some of the heads need.
class Mlp::Pass {
 public:
  Pass(const Mlp& mlp, const Kernels& simd, unsigned heads)
      : mlp_(mlp), simd_(simd), heads_(heads) {
    thread_local AlignedBuffer<float> memory;
    const Index tiles = mlp.feature_count_ * kTileStride;
    values_ = memory.reserve(2 * tiles + mlp.scratch_size_);
    gradients_ = values_ + tiles;
    scratch_ = gradients_ + tiles;
  }

  float* output(int head) const { return values_ + offset(mlp_.heads_[head]); }
  float* output_gradient(int head) const { return gradients_ + offset(mlp_.heads_[head]); }
  float* input_gradient() const { return gradients_; }
  float* scratch() const { return scratch_; }

  void forward(const float* inputs, Rows rows) {
    const Index width = mlp_.input_size_;
    const InputScaling& scaling = mlp_.scaling_;
    count_ = rows.count;
    simd_.f32.rows_to_tile(inputs, width, width, rows, values_);
    if (scaling.shift) {
      simd_.scale_tile(values_, width, count_, scaling.shift, scaling.scale, scaling.clip);
    }
    for (const Layer& layer : mlp_.layers_) {
      if (layer.heads & heads_) simd_.dense_forward(dense(layer));
    }
  }

  void backward(float* d_parameters, bool add, bool to_inputs) const {
    const std::vector<Layer>& layers = mlp_.layers_;
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
      float* d_own = d_parameters + layer->first_parameter;
      if (!(layer->heads & heads_)) {
        if (!add) std::fill_n(d_own, layer->outputs * (layer->inputs + 1), 0.0f);
        continue;
      }
      const bool to_source = layer->source >= 0 || (to_inputs && layer->inputs > 0);
      const bool sibling_went_first = std::any_of(layers.rbegin(), layer, [&](const Layer& other) {
        return other.source == layer->source && (other.heads & heads_);
      });
      simd_.dense_backward(
          dense(*layer),
          {gradients_ + layer->first_feature * kTileStride, d_own, add,
           to_source ? gradients_ + offset(layer->source) : nullptr, sibling_went_first, scratch_});
    }
  }

 private:
  // The inputs come first in the workspace.
  Index offset(int layer) const {
    return layer < 0 ? 0 : mlp_.layers_[layer].first_feature * kTileStride;
  }

  DenseTile dense(const Layer& layer) const {
    return {layer.inputs,
            layer.outputs,
            count_,
            layer.activation,
            mlp_.parameters_ + layer.first_parameter,
            values_ + offset(layer.source),
            values_ + layer.first_feature * kTileStride};
  }

  const Mlp& mlp_;
  const Kernels& simd_;
  unsigned heads_;
  Index count_ = 0;
  float *values_, *gradients_, *scratch_;
};

Mlp::Mlp(Index inputs, const std::vector<LayerSpec>& layers, PerHead<int> heads)
    : input_size_(inputs), feature_count_(inputs), heads_(heads) {
  require(inputs >= 1 && inputs <= kMaxWidth, "a network takes 1 to ", kMaxWidth, " inputs, not ",
          inputs);
  require(layers.size() <= 4096, "a network has at most 4096 layers, not ", layers.size());
  for (const LayerSpec& spec : layers) {
    require(spec.source >= LayerSpec::kNothing && spec.source < int(layers_.size()), "layer ",
            layers_.size(), " reads layer ", spec.source, ", which does not come before it");
    require(spec.outputs >= 1 && spec.outputs <= kMaxWidth, "a layer has 1 to ", kMaxWidth,
            " units, not ", spec.outputs);
    Index width = spec.source == LayerSpec::kInput ? inputs : 0;
    if (spec.source >= 0) width = layers_[spec.source].outputs;
    layers_.push_back({spec, width, parameter_count_, feature_count_, 0});
    parameter_count_ += spec.outputs * (width + 1);
    feature_count_ += spec.outputs;
    // The loss borrows the scratch for two tiles of the policy's width.
    scratch_size_ = std::max(
        {scratch_size_, dense_scratch_size(width, spec.outputs), 2 * spec.outputs * kTileStride});
  }
  for (int head = 0; head < kHeadCount; ++head) {
    const int last = heads[head];
    if (last == kNoHead) continue;
    const auto reads_it = [&](const Layer& layer) { return layer.source == last; };
    require(last >= 0 && last < int(layers_.size()) && layers_[last].heads == 0 &&
                std::none_of(layers_.begin(), layers_.end(), reads_it),
            "the ", kHeadNames[head], " head must be a last layer of its own, not layer ", last);
    for (int layer = last; layer >= 0; layer = layers_[layer].source) {
      layers_[layer].heads |= 1u << head;
    }
  }
}

void Mlp::bind(const float* parameters, float* gradients, InputScaling scaling) {
  parameters_ = parameters;
  gradients_ = gradients;
  scaling_ = scaling;
}

Index Mlp::head_size(int head) const {
  return heads_[head] == kNoHead ? 0 : layers_[heads_[head]].outputs;
}

void Mlp::forward(const float* inputs, Rows range, PerHead<float*> outputs, int threads) const {
  const Kernels& simd = kernels();
  parallel_for(ceil_div(range.count, kForwardRowsPerTask), threads, [&](Index task) {
    Pass pass(*this, simd, heads_of(outputs));
    const Rows share = range.slice(task * kForwardRowsPerTask, kForwardRowsPerTask);
    for (Index start = 0; start < share.count; start += kTileRows) {
      const Rows rows = share.slice(start, kTileRows);
      pass.forward(inputs, rows);
      for (int head = 0; head < kHeadCount; ++head) {
        if (!outputs[head]) continue;
        const Index width = head_size(head);
        simd.f32.tile_to_rows(pass.output(head), width, rows.count,
                              outputs[head] + rows.first * width, width);
      }
    }
  });
}

// Each part costs a pass over the parameters, so it takes two tiles where there are enough.
Index Mlp::gradient_parts(Index rows, Index parameter_count) {
  const Index tiles = ceil_div(rows, kTileRows);
  const Index affordable = kPartialGradientBudget / std::max<Index>(parameter_count, 1);
  return least(tiles, std::max<Index>(2, std::min({tiles / 2, affordable, kMaxGradientParts})));
}

// `seed(pass, simd, part, rows)` sets the output gradients of a tile whose forward pass is done.
template <class Seed>
void Mlp::differentiate(const float* inputs, Rows rows, unsigned heads, float* d_inputs,
                        int threads, const Seed& seed) {
  const std::lock_guard lock(gradient_mutex_);
  const Kernels& simd = kernels();
  const Index tiles = ceil_div(rows.count, kTileRows);
  const Index parts = gradient_parts(rows.count, parameter_count_);
  const Index stride = round_up(parameter_count_, kMaxLanes);
  float* partial = partial_gradients_.reserve((parts - 1) * stride);

  parallel_for(parts, threads, [&](Index part) {
    Pass pass(*this, simd, heads);
    float* d_parameters = part == 0 ? gradients_ : partial + (part - 1) * stride;
    const Index first = tiles * part / parts, last = tiles * (part + 1) / parts;
    for (Index tile = first; tile < last; ++tile) {
      const Rows tile_rows = rows.slice(tile * kTileRows, kTileRows);
      pass.forward(inputs, tile_rows);
      seed(pass, simd, part, tile_rows);
      pass.backward(d_parameters, tile > first, d_inputs);
      if (!d_inputs) continue;
      simd.f32.tile_to_rows(pass.input_gradient(), input_size_, tile_rows.count,
                            d_inputs + tile_rows.first * input_size_, input_size_);
    }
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

void Mlp::backward(const float* inputs, Index count, PerHead<const float*> d_outputs,
                   float* d_inputs, int threads) {
  const unsigned heads = heads_of(d_outputs);
  const bool reaches_inputs = std::any_of(layers_.begin(), layers_.end(), [&](const Layer& layer) {
    return layer.source == LayerSpec::kInput && (layer.heads & heads);
  });
  if (d_inputs && !reaches_inputs) std::fill_n(d_inputs, count * input_size_, 0.0f);
  differentiate(inputs, {nullptr, 0, count}, heads, reaches_inputs ? d_inputs : nullptr, threads,
                [&](const Pass& pass, const Kernels& simd, Index, Rows rows) {
                  for (int head = 0; head < kHeadCount; ++head) {
                    if (!d_outputs[head]) continue;
                    simd.f32.rows_to_tile(d_outputs[head], head_size(head), head_size(head), rows,
                                          pass.output_gradient(head));
                  }
                });
}

PpoResult Mlp::ppo_gradient(const float* inputs, const PpoBatch<float>& batch, Rows rows,
                            int threads) {
  const PpoScale scale = ppo_scale(batch, rows);
  const unsigned heads =
      heads_of(PerHead<const void*>{batch.advantages, batch.actions, batch.returns});
  const bool shared_log_std = batch.actions && layers_[heads_[kLogStdHead]].inputs == 0;
  std::vector<PpoSums> sums(gradient_parts(rows.count, parameter_count_));
  differentiate(inputs, rows, heads, nullptr, threads,
                [&](const Pass& pass, const Kernels& simd, Index part, Rows tile_rows) {
                  const PpoTiles<float> tiles{pass.output(kPolicyHead),
                                              pass.output(kLogStdHead),
                                              pass.output(kValueHead),
                                              pass.output_gradient(kPolicyHead),
                                              pass.output_gradient(kLogStdHead),
                                              pass.output_gradient(kValueHead),
                                              pass.scratch(),
                                              shared_log_std};
                  simd.f32.ppo_tile(batch, scale, tile_rows, tiles, sums[part]);
                });
  return ppo_result(batch, rows, sums);
}

}  // namespace fastrl
