// The replay buffer on a GPU.
#pragma once

#include <vector>

#include "core/cuda.h"
#include "replay/ring.h"

namespace fastrl::cuda {

void sample_replay(const replay::Ring& ring, const replay::Draw& draw,
                   const std::vector<replay::Copy>& copies, Stream stream);

}  // namespace fastrl::cuda
