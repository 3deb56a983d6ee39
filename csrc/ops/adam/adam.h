// Gradient clipping by global norm, and Adam, on the CPU. One pass measures the norm, and a second
// fuses the clipping, both moments, weight decay and the parameter update.
#pragma once

#include "ops/adam/step_control.h"

namespace fastrl {

// Steps the first member, unless `decide_step` skips the step, and returns whether it did. The
// gradient's norm is measured here, so the one in `minibatch` is ignored.
bool adam_step(const AdamState& adam, const float* gradients, MinibatchResult minibatch,
               int threads);

}  // namespace fastrl
