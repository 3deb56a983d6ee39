// PPO's loss over a minibatch: the steps before and after its tiles, and the whole of it for
// network outputs that are already in memory.
#pragma once

#include <vector>

#include "core/kernels.h"

namespace fastrl {

struct PpoResult {
  double loss;
  PpoSums stats;
};

template <class T>
PpoScale ppo_scale(const PpoBatch<T>& batch, Rows rows);

// Adds the parts in order. Throws if any of them met an illegal action.
template <class T>
PpoResult ppo_result(const PpoBatch<T>& batch, Rows rows, const std::vector<PpoSums>& parts);

template <class T>
PpoResult ppo_loss(const PpoBatch<T>& batch, const PpoOutputs<T>& outputs, Index rows, int threads);

}  // namespace fastrl
