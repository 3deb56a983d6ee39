// PPO's loss over a minibatch on the CPU. Fused: the clipped surrogate, the value loss, the
// entropy, the statistics and all gradients. `PpoLoss` is for a native network to train on, and
// `ppo_loss` for network outputs that are already in memory.
#pragma once

#include <array>
#include <vector>

#include "nn/loss.h"

namespace fastrl {

// The loss, and then the statistics in the order of STAT_NAMES in fastrl/ops/_checks.py.
using PpoResult = std::array<double, 6>;

// Throws if an action is illegal.
template <class T>
PpoResult ppo_loss(const PpoBatch<T>& batch, const PpoOutputs<T>& outputs, Index rows, int threads);

// Its results are a PpoResult, and then the value of each penalty that is in use.
class PpoLoss final : public Loss {
 public:
  PpoLoss(const PpoBatch<float>& batch, const Penalties& penalties)
      : batch_(batch), penalties_(penalties) {}

  unsigned heads() const override;
  bool has_separate_value_term() const override { return true; }
  void begin(Rows rows, Index parts) override;
  void add_tile(const LossTile& tile) override;
  std::vector<double> finish(Rows rows) override;

 private:
  const PpoBatch<float>& batch_;
  Penalties penalties_;
  PpoScale scale_;
  std::vector<PpoSums> parts_;  // For each part, the policy's sums and then the value's.
};

}  // namespace fastrl
