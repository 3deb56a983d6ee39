#include "nn/saved_forward.h"

#include "nn/pass.h"

namespace fastrl {

const Blocks& SavedForward::saved_blocks() const {
  require(blocks_.samples() > 0, "a backward pass needs a forward pass first");
  return blocks_;
}

void SavedForward::use_saved_activations(Network::Pass& pass, const Block& block) const {
  pass.begin(block, activations_ + block.first_tile * network_.floats_per_tile());
}

void SavedForward::forward(const float* inputs, Rows rows, PerHead<float*> outputs, int threads) {
  const std::lock_guard lock(mutex_);
  blocks_ = Blocks();
  Blocks blocks = network_.blocks_of(inputs, rows, heads_);
  activations_ = memory_.reserve(blocks.tiles() * network_.floats_per_tile());
  const auto visit = [&](Network::Pass& pass, const Network::Task& task) {
    const Rows own = rows.slice(task.block.start, task.block.count);
    use_saved_activations(pass, task.block);
    pass.forward(inputs, own);
    pass.write_outputs({outputs}, own);
  };
  network_.for_each_block(blocks, heads_, threads, visit);
  blocks_ = std::move(blocks);
}

void SavedForward::backward(PerHead<float*> d_outputs, int threads) {
  const std::lock_guard lock(mutex_);
  const auto seed = [&](Network::Pass& pass, const Network::Task& task) {
    use_saved_activations(pass, task.block);
    pass.read_output_gradients(d_outputs, {nullptr, task.block.start, task.block.count});
  };
  network_.differentiate(saved_blocks(), heads_, nullptr, threads, seed);
}

void SavedForward::fisher_product(const ActionParts& parts, const float* vector, int threads) {
  const std::lock_guard lock(mutex_);
  const auto seed = [&](Network::Pass& pass, const Network::Task& task) {
    use_saved_activations(pass, task.block);
    pass.tangent(vector);
    for (Index tile = 0; tile < pass.tiles(); ++tile) {
      const PerHead<float*> outputs = pass.outputs(tile), changes = pass.output_gradients(tile);
      const Index count = least(kTileRows, task.block.count - tile * kTileRows);
      pass.simd().metric_tile({parts, count, float(1.0 / blocks_.samples()), outputs[kPolicyHead],
                               outputs[kLogStdHead], changes[kPolicyHead], changes[kLogStdHead],
                               pass.scratch()});
    }
  };
  network_.differentiate(saved_blocks(), heads_, nullptr, threads, seed);
}

}  // namespace fastrl
