// Discounted sums and GAE on a GPU. Fused: TD error, trace, advantage and return.
#pragma once

#include "core/cuda.h"
#include "ops/scan/scan_math.h"

namespace fastrl::cuda {

template <class T>
void scan(const Scan<T>& scan, Stream stream);

}  // namespace fastrl::cuda
