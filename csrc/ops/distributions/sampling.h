#pragma once

#include "core/rng.h"
#include "ops/distributions/action_parts.h"

namespace fastrl {

// The policy's outputs for a batch, as row-major tensors.
struct PolicyOutputs {
  ActionParts parts;
  const float *policy, *log_std;
  // The standard normals to sample a Gaussian with. If this is null, the sampler draws them.
  const float* normals = nullptr;
};

// The outputs of sampling. A single categorical writes `classes`, and any other policy `actions`.
struct SampledActions {
  Index* classes;
  float *actions, *log_probs;

  SampledActions from_row(Index row, const ActionParts& parts) const {
    return {classes ? classes + row : nullptr, actions ? actions + row * parts.entries() : nullptr,
            log_probs + row};
  }
};

// Samples actions on the CPU, fused with their log-probabilities. Row r's noise depends only on
// (key, step, first_stream + r), and part p of an action uses the key `key + p`. Returns false if
// an output was NaN or infinite.
bool sample_actions(const PolicyOutputs& outputs, Rows range, Noise noise, std::uint64_t step,
                    const SampledActions& sampled, int threads);

// Fills a flat buffer with standard normals. Each RNG stream gives four.
void draw_normals(std::uint64_t key, std::uint64_t step, float* draws, Index size);

}  // namespace fastrl
