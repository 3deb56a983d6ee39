#include "nn/saved_forward.h"

#include "nn/mlp_pass.h"

namespace fastrl {

Rows SavedForward::saved_rows() const {
  require(count_ > 0, "a backward pass needs a forward pass first");
  return {nullptr, 0, count_};
}

void SavedForward::use_saved_activations(Mlp::Pass& pass, const Mlp::Tile& tile) const {
  pass.keep_values_in(activations_ + tile.index * mlp_.tile_size(), tile.rows.count);
}

void SavedForward::forward(const float* inputs, Rows rows, PerHead<float*> outputs, int threads) {
  const std::lock_guard lock(mutex_);
  count_ = 0;
  activations_ = memory_.reserve(ceil_div(rows.count, kTileRows) * mlp_.tile_size());
  mlp_.for_each_tile(rows, heads_, threads, [&](Mlp::Pass& pass, const Mlp::Tile& tile) {
    use_saved_activations(pass, tile);
    pass.forward(inputs, tile.rows);
    pass.write_outputs(outputs, tile.rows);
  });
  count_ = rows.count;
}

void SavedForward::backward(PerHead<float*> d_outputs, int threads) {
  const std::lock_guard lock(mutex_);
  const auto seed = [&](Mlp::Pass& pass, const Mlp::Tile& tile) {
    use_saved_activations(pass, tile);
    pass.read_output_gradients(d_outputs, tile.rows);
  };
  mlp_.differentiate(saved_rows(), heads_, nullptr, threads, seed);
}

void SavedForward::fisher_product(const ActionParts& parts, const float* vector, int threads) {
  const std::lock_guard lock(mutex_);
  const auto seed = [&](Mlp::Pass& pass, const Mlp::Tile& tile) {
    use_saved_activations(pass, tile);
    pass.tangent(vector);
    pass.simd().metric_tile({parts, tile.rows.count, float(1.0 / count_), pass.output(kPolicyHead),
                             pass.output(kLogStdHead), pass.output_gradient(kPolicyHead),
                             pass.output_gradient(kLogStdHead), pass.scratch()});
  };
  mlp_.differentiate(saved_rows(), heads_, nullptr, threads, seed);
}

}  // namespace fastrl
