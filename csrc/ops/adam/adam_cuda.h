// Gradient clipping by global norm, and Adam, on a GPU. Fused with them: KL early stopping, the
// adaptive learning rate and the sums of the statistics.
#pragma once

#include "core/cuda.h"
#include "ops/adam/step_control.h"

namespace fastrl::cuda {

// Steps the first member in three launches, which use the whole GPU on a large network.
void adam_step(const AdamState& adam, const float* gradients, const float* stats, int stat_count,
               bool ends_epoch, double* scratch, Stream stream);

// Steps every member of a population of small networks in one launch. `sums` is
// [members, size + stat_count + 1]: the gradient and the statistics summed over a minibatch's
// samples, and then the number of samples.
void adam_step_from_sums(const AdamState& adam, const float* sums, int stat_count, bool ends_epoch,
                         Stream stream);

}  // namespace fastrl::cuda
