// The value loss, for a native network to train on.
#pragma once

#include <numeric>

#include "nn/loss.h"

namespace fastrl {

// Its results are the loss, which includes the coefficient, and the mean squared error.
class ValueLoss final : public Loss {
 public:
  explicit ValueLoss(const ValueTargets<float>& targets) : targets_(targets) {}

  unsigned heads() const override { return 1u << kValueHead; }

  void begin(Rows rows, Index parts) override {
    sample_weight_ = 1.0 / rows.count;
    errors_.assign(parts, 0);
  }

  void add_tile(const LossTile& tile) override {
    tile.simd.value_tile(targets_, sample_weight_, tile.rows, tile.outputs[kValueHead],
                         tile.d_outputs[kValueHead], errors_[tile.part]);
  }

  std::vector<double> finish(Rows) override {
    const double error = std::accumulate(errors_.begin(), errors_.end(), 0.0);
    return {targets_.coefficient * error, error};
  }

 private:
  ValueTargets<float> targets_;
  double sample_weight_ = 0;
  std::vector<double> errors_;
};

}  // namespace fastrl
