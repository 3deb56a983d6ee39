// Gradient clipping and Adam on the CPU.
#pragma once

#include "ops/adam/step_control.h"

namespace fastrl {

// Steps the first member, unless its control decides against that. Returns whether it did. The
// gradient's norm is measured here, so the one in `minibatch` is ignored.
bool adam_step(const AdamState& adam, const float* gradients, MinibatchResult minibatch,
               int threads);

}  // namespace fastrl
