// A forward pass of the native network with saved activations, which any number of backward passes
// and Fisher-vector products can reuse.
#pragma once

#include "nn/mlp.h"

namespace fastrl {

class SavedForward {
 public:
  // `heads` has a bit for each head that is evaluated.
  SavedForward(Mlp& mlp, unsigned heads) : mlp_(mlp), heads_(heads) {}

  // Saves the activations, and writes the outputs that are not null. The parameters must not change
  // while the activations are in use.
  void forward(const float* inputs, Rows rows, PerHead<float*> outputs, int threads);
  // Computes the network's gradients from the output gradients of all evaluated heads.
  void backward(PerHead<float*> d_outputs, int threads);
  // Sets the network's gradients to J^T M J v, where M is the policy's Fisher metric, as a mean
  // over the rows. Fused: the tangent, the metric and the backward pass of each tile.
  void fisher_product(const ActionParts& parts, const float* vector, int threads);

 private:
  Rows saved_rows() const;
  void use_saved_activations(Mlp::Pass& pass, const Mlp::Tile& tile) const;

  Mlp& mlp_;
  unsigned heads_;
  std::mutex mutex_;
  AlignedBuffer<float> memory_;
  float* activations_ = nullptr;
  Index count_ = 0;
};

}  // namespace fastrl
