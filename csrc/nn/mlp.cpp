#include "nn/mlp.h"

#include <algorithm>
#include <utility>

#include "nn/mlp_pass.h"

namespace fastrl {
namespace {

constexpr Index kMaxWidth = Index(1) << 24;
constexpr Index kMaxGradientParts = 32;
constexpr Index kPartialGradientBudget = Index(1) << 26;  // floats
constexpr Index kForwardRowsPerTask = 2 * kTileRows;

}  // namespace

Mlp::Mlp(Index inputs, const std::vector<LayerSpec>& layers, PerHead<int> heads, RowLayout row)
    : input_size_(inputs), feature_count_(inputs), heads_(heads), row_(row) {
  require(inputs >= 1 && inputs <= kMaxWidth, "a network takes 1 to ", kMaxWidth, " inputs, not ",
          inputs);
  require(layers.size() <= 4096, "a network has at most 4096 layers, not ", layers.size());
  for (const LayerSpec& spec : layers) {
    require(spec.source >= LayerSpec::kConstant && spec.source < int(layers_.size()), "layer ",
            layers_.size(), " reads layer ", spec.source, ", which does not come before it");
    require(spec.outputs >= 1 && spec.outputs <= kMaxWidth, "a layer has 1 to ", kMaxWidth,
            " units, not ", spec.outputs);
    Index width = spec.source == LayerSpec::kInput ? inputs : 0;
    if (spec.source >= 0) width = layers_[spec.source].outputs;
    Index& count = spec.source == LayerSpec::kConstant ? constant_count_ : parameter_count_;
    layers_.push_back({spec, width, count, feature_count_, 0});
    count += spec.outputs * (width + 1);
    feature_count_ += spec.outputs;
    scratch_size_ = std::max({scratch_size_, dense_scratch_size(width, spec.outputs),
                              kLossScratchTiles * spec.outputs * kTileStride});
  }
  for (int head = 0; head < kHeadCount; ++head) {
    const int last = heads[head];
    if (last == kNoHead) continue;
    const auto reads_it = [&](const Layer& layer) { return layer.source == last; };
    require(last >= 0 && last < int(layers_.size()) && layers_[last].heads == 0 &&
                std::none_of(layers_.begin(), layers_.end(), reads_it),
            "the ", kHeadNames[head], " head must be a last layer of its own, not layer ", last);
    require(layers_[last].activation == Activation::kNone, "the ", kHeadNames[head],
            " head must be linear");
    for (int layer = last; layer >= 0; layer = layers_[layer].source) {
      layers_[layer].heads |= 1u << head;
    }
  }
  require(row.size >= inputs && row.size <= 4 * kMaxWidth, "a row of ", row.size, " cannot hold ",
          inputs, " inputs");
  require(row.mask_size >= 0 && row.mask_size <= head_size(kPolicyHead) && row.first_mask >= 0 &&
              row.first_mask <= row.size - row.mask_size,
          "a mask of ", row.mask_size, " does not fit the row or the policy");
}

void Mlp::bind(const float* parameters, float* gradients, const float* constants,
               InputScaling scaling) {
  constants_ = constants;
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
      pass.write_outputs(outputs, rows);
    }
  });
}

// Each partial gradient costs a pass over the parameters, so a part takes at least two tiles where
// there are enough.
Index Mlp::gradient_parts(Index rows, Index parameter_count) {
  const Index tiles = ceil_div(rows, kTileRows);
  const Index affordable = kPartialGradientBudget / std::max<Index>(parameter_count, 1);
  return least(tiles, std::max<Index>(2, std::min({tiles / 2, affordable, kMaxGradientParts})));
}

bool Mlp::reads_inputs(unsigned heads) const {
  return std::any_of(layers_.begin(), layers_.end(), [&](const Layer& layer) {
    return layer.source == LayerSpec::kInput && (layer.heads & heads);
  });
}

void Mlp::backward(const float* inputs, Index count, PerHead<float*> d_outputs, float* d_inputs,
                   int threads) {
  const unsigned heads = heads_of(d_outputs);
  if (d_inputs && !reads_inputs(heads))
    std::fill_n(std::exchange(d_inputs, nullptr), count * input_size_, 0.0f);
  differentiate({nullptr, 0, count}, heads, d_inputs, threads, [&](Pass& pass, const Tile& tile) {
    pass.forward(inputs, tile.rows);
    pass.read_output_gradients(d_outputs, tile.rows);
  });
}

void Mlp::input_gradients(const float* inputs, Index count, PerHead<float*> outputs,
                          PerHead<float*> d_outputs, Index width, float* d_inputs,
                          int threads) const {
  const Index first = input_size_ - width;
  for_each_tile({nullptr, 0, count}, heads_of(outputs), threads, [&](Pass& pass, const Tile& tile) {
    pass.forward(inputs, tile.rows);
    pass.write_outputs(outputs, tile.rows);
    pass.read_output_gradients(d_outputs, tile.rows);
    pass.backward(nullptr, false, first);
    pass.simd().f32.tile_to_rows(pass.input_gradient() + first * kTileStride, width,
                                 tile.rows.count, d_inputs + tile.rows.first * width, width);
  });
}

std::vector<double> Mlp::evaluate(const float* inputs, Rows rows, Loss& loss, bool with_gradient,
                                  int threads) {
  const unsigned heads = loss.heads();
  const bool shared_log_std =
      (heads & 1u << kLogStdHead) && layers_[heads_[kLogStdHead]].inputs == 0;
  loss.begin(rows, gradient_parts(rows.count, parameter_count_));
  const auto visit = [&](Pass& pass, const Tile& tile) {
    pass.forward(inputs, tile.rows);
    PerHead<float*> outputs, d_outputs;
    for (int head = 0; head < kHeadCount; ++head) {
      outputs[head] = pass.output(head);
      d_outputs[head] = pass.output_gradient(head);
    }
    loss.add_tile(
        {pass.simd(), tile.part, tile.rows, outputs, d_outputs, pass.scratch(), shared_log_std});
  };
  if (with_gradient) {
    differentiate(rows, heads, nullptr, threads, visit);
  } else {
    for_each_tile(rows, heads, threads, visit);
  }
  return loss.finish(rows);
}

}  // namespace fastrl
