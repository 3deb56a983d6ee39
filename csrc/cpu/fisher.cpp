#include "cpu/fisher.h"

#include "cpu/mlp_pass.h"

namespace fastrl {

Fisher::Fisher(Mlp& mlp) : mlp_(mlp) {
  const Index size = mlp.head_size(kPolicyHead), spreads = mlp.head_size(kLogStdHead);
  require(size > 0, "the network has no policy head");
  require(spreads == 0 || spreads == size, "the log_std head has ", spreads,
          " outputs and the policy head ", size);
  heads_ = heads_of(PerHead<Index>{size, spreads, 0});
}

void Fisher::linearize(const float* inputs, Rows rows, int threads) {
  const std::lock_guard lock(mutex_);
  count_ = 0;
  activations_ = memory_.reserve(ceil_div(rows.count, kTileRows) * mlp_.tile_size());
  mlp_.for_each_tile(rows, heads_, threads, [&](Mlp::Pass& pass, const Mlp::Tile& tile) {
    pass.keep_values_in(activations_ + tile.index * mlp_.tile_size(), tile.rows.count);
    pass.forward(inputs, tile.rows);
  });
  count_ = rows.count;
}

void Fisher::multiply(const float* vector, int threads) {
  const std::lock_guard lock(mutex_);
  require(count_ > 0, "a Fisher product needs linearize first");
  const bool gaussian = mlp_.head_size(kLogStdHead) > 0;
  const auto seed = [&](Mlp::Pass& pass, const Mlp::Tile& tile) {
    pass.keep_values_in(activations_ + tile.index * mlp_.tile_size(), tile.rows.count);
    pass.tangent(vector);
    pass.simd().metric_tile(
        {mlp_.head_size(kPolicyHead), tile.rows.count, float(1.0 / count_),
         pass.output(kPolicyHead), gaussian ? pass.output(kLogStdHead) : nullptr,
         pass.output_gradient(kPolicyHead), pass.output_gradient(kLogStdHead), pass.scratch()});
  };
  mlp_.differentiate({nullptr, 0, count_}, heads_, nullptr, threads, seed);
}

}  // namespace fastrl
