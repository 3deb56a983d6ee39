// Products with the Fisher matrix of the native network's policy, J^T M J v, where M is the
// distribution's metric. Fused: the tangent, the metric and the backward pass of each tile, all on
// activations that one forward pass has kept.
#pragma once

#include "cpu/mlp.h"

namespace fastrl {

class Fisher {
 public:
  explicit Fisher(Mlp& mlp);

  // Keeps the activations of these rows. The parameters must then stay as they are.
  void linearize(const float* inputs, Rows rows, int threads);
  // Sets the network's gradients to the product's mean over those rows.
  void multiply(const float* vector, int threads);

 private:
  Mlp& mlp_;
  unsigned heads_;
  std::mutex mutex_;
  AlignedBuffer<float> memory_;
  float* activations_ = nullptr;
  Index count_ = 0;
};

}  // namespace fastrl
