#pragma once

#include "core/rng.h"

namespace fastrl {

// Row-major policy outputs: logits, or with `log_std`, means.
struct PolicyOutputs {
  Index size;
  const float *policy, *log_std;
};

// Room for each row's action: `classes` for logits, otherwise `actions`.
struct SampledActions {
  Index* classes;
  float *actions, *log_probs;

  SampledActions from_row(Index row, Index size) const {
    return {classes ? classes + row : nullptr, actions ? actions + row * size : nullptr,
            log_probs + row};
  }
};

// Row r's noise depends on (key, step, first_stream + r) alone. Returns false if an output was NaN
// or infinite.
bool sample_actions(const PolicyOutputs& outputs, Rows range, Noise noise, std::uint64_t step,
                    const SampledActions& sampled, int threads);

}  // namespace fastrl
