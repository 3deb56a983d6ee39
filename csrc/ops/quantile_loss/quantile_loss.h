// The quantile loss, for a native network to train on.
#pragma once

#include "nn/loss.h"

namespace fastrl {

// Its results are the loss, the mean squared TD error and the mean Q.
class QuantileLoss final : public Loss {
 public:
  explicit QuantileLoss(const QuantileTargets& targets) : targets_(targets) {}

  unsigned heads() const override { return 1u << kValueHead; }

  void begin(Rows rows, Index parts) override {
    for (Index r = 0; targets_.chosen && r < rows.count; ++r) {
      const Index action = targets_.chosen[rows[r]];
      require(action >= 0 && action < targets_.actions, "action ", action, " is not one of the ",
              targets_.actions);
    }
    sample_weight_ = 1.0 / rows.count;
    sums_.assign(parts, {});
  }

  void add_tile(const LossTile& tile) override {
    tile.simd.quantile_tile(targets_, sample_weight_, tile.rows, tile.outputs[kValueHead],
                            tile.d_outputs[kValueHead], tile.scratch, sums_[tile.part]);
  }

  std::vector<double> finish(Rows) override {
    QuantileSums total;
    for (const QuantileSums& part : sums_) {
      total.loss += part.loss;
      total.squared_error += part.squared_error;
      total.q += part.q;
    }
    return {total.loss, total.squared_error, total.q};
  }

 private:
  QuantileTargets targets_;
  double sample_weight_ = 0;
  std::vector<QuantileSums> sums_;
};

}  // namespace fastrl
