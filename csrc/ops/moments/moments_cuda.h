// Running means and variances on a GPU.
#pragma once

#include "core/cuda.h"
#include "ops/moments/moments_math.h"

namespace fastrl::cuda {

// The size, in doubles, of the scratch memory for each member.
Index moments_scratch_size(Index rows, Index width);

// Adds the same `rows` of each member's tensor. A column's moments stay as they were if one of its
// values is not finite, or if a row lies outside the tensor.
template <class T>
void update_moments(Index members, const Moments& moments, const T* tables, Index table_rows,
                    Rows rows, double* scratch, Stream stream);

// Derives the shift and the scale that standardise a network's inputs. The tensors are flat, so
// they may hold any number of members. Inputs that are not `chosen` pass unchanged.
struct InputStandardization {
  Index size;
  const double *mean, *variance;
  const Flag* chosen;
  float *shift, *scale;
};
void refresh_scaling(const InputStandardization& inputs, Stream stream);

}  // namespace fastrl::cuda
