// A forward pass of the native network with saved activations, which any number of backward passes
// and Fisher-vector products can reuse.
#pragma once

#include "nn/network.h"

namespace fastrl {

class SavedForward {
 public:
  // `heads` has a bit for each head that is evaluated.
  SavedForward(Network& network, unsigned heads) : network_(network), heads_(heads) {}

  // Saves the activations, and writes the outputs that are not null. The parameters must not change
  // while the activations are in use.
  void forward(const float* inputs, Rows rows, PerHead<float*> outputs, int threads);
  // Computes the network's gradients from the output gradients of all evaluated heads.
  void backward(PerHead<float*> d_outputs, int threads);
  // Sets the network's gradients to J^T M J v, where M is the policy's Fisher metric, as a mean
  // over the rows. Fused: the tangent, the metric and the backward pass of each block.
  void fisher_product(const ActionParts& parts, const float* vector, int threads);

 private:
  const Blocks& saved_blocks() const;
  void use_saved_activations(Network::Pass& pass, const Block& block) const;

  Network& network_;
  unsigned heads_;
  std::mutex mutex_;
  AlignedBuffer<float> memory_;
  float* activations_ = nullptr;
  Blocks blocks_;
};

}  // namespace fastrl
