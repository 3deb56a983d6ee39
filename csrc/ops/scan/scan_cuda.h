// Discounted sums and GAE on a GPU.
#pragma once

#include "core/cuda.h"
#include "ops/scan/scan_math.h"

namespace fastrl::cuda {

template <class T>
void scan(const Scan<T>& scan, Stream stream);

}  // namespace fastrl::cuda
