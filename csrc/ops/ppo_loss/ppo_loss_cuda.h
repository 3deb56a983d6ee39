// PPO's loss on a GPU.
#pragma once

#include "core/cuda.h"
#include "ops/ppo_loss/ppo_loss_math.h"

namespace fastrl::cuda {

// The ends of ActionParts, where a kernel can read them.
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
