// PPO's loss on a GPU, from network outputs that are already in memory. Fused: the clipped
// surrogate, the value loss, the entropy, the statistics and all gradients.
#pragma once

#include "core/cuda.h"
#include "ops/ppo_loss/ppo_loss_math.h"

namespace fastrl::cuda {

// `ActionParts::ends` by value, so that a kernel can read them.
struct Segments {
  static constexpr int kMost = 128;
  int ends[kMost];
};

// Writes a row of d_log_std for every row. An action that is not legal, or a weight that is
// negative or not finite, makes the loss NaN.
template <class T>
void ppo_loss(const PpoBatch<T>& batch, const Segments& segments, const PpoOutputs<T>& outputs,
              Index rows, T* loss, T* stats, double* scratch, Stream stream);

}  // namespace fastrl::cuda
