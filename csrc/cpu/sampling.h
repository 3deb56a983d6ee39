#pragma once

#include "core/common.h"

namespace fastrl {

// Row-major policy outputs: logits, or with `log_std`, means.
struct PolicyOutputs {
  Index count, size;
  const float *policy, *log_std;
};

// Room for `count` actions: `classes` for logits, otherwise `actions`.
struct SampledActions {
  Index* classes;
  float *actions, *log_probs;
};

// Row r's noise depends on (key, step, r) alone. Returns false if an output was NaN or infinite.
bool sample_actions(const PolicyOutputs& outputs, std::uint64_t key, std::uint64_t step,
                    const SampledActions& sampled, int threads);

}  // namespace fastrl
