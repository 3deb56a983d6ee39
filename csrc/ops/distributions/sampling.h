#pragma once

#include "core/rng.h"
#include "ops/distributions/action_parts.h"

namespace fastrl {

// Row-major.
struct PolicyOutputs {
  ActionParts parts;
  const float *policy, *log_std;
};

// Room for each row's action: `classes` for one categorical alone, otherwise `actions`.
struct SampledActions {
  Index* classes;
  float *actions, *log_probs;

  SampledActions from_row(Index row, const ActionParts& parts) const {
    return {classes ? classes + row : nullptr, actions ? actions + row * parts.entries() : nullptr,
            log_probs + row};
  }
};

// Row r's noise depends on (key, step, first_stream + r) alone; part p of an action takes the key
// key + p. Returns false if an output was NaN or infinite.
bool sample_actions(const PolicyOutputs& outputs, Rows range, Noise noise, std::uint64_t step,
                    const SampledActions& sampled, int threads);

}  // namespace fastrl
