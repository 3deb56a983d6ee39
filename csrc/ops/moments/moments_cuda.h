// Running means and variances on a GPU.
#pragma once

#include "core/cuda.h"
#include "ops/moments/moments_math.h"

namespace fastrl::cuda {

// A column with a value that is not finite, or from a row outside the table, stays as it was.
Index moments_scratch_size(Index rows, Index width);
template <class T>
void update_moments(const Moments& moments, const T* table, Index table_rows, Rows rows,
                    double* scratch, Stream stream);

}  // namespace fastrl::cuda
