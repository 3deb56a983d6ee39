// The replay buffer on a GPU.
#pragma once

#include <vector>

#include "core/cuda.h"
#include "replay/ring.h"

namespace fastrl::cuda {

// Adds one of the steps. The pool must have a free place for every environment, and `places` is
// scratch with an entry for each.
void add_to_replay(const replay::Ring& ring, const replay::Pool& pool, const replay::Steps& steps,
                   Index step, replay::Code* places, Stream stream);

void sample_replay(const replay::Ring& ring, const replay::Draw& draw,
                   const std::vector<replay::Copy>& copies, Stream stream);

}  // namespace fastrl::cuda
