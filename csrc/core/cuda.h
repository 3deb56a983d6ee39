// What the host passes to every CUDA kernel. Each op declares its calls in a NAME_cuda.h. A call
// only enqueues work on a stream: it allocates nothing, waits for nothing, trusts its arguments,
// and throws if a launch fails.
//
// A kernel with `members` serves a population of agents in one launch. Its tensors then have a
// leading axis of that length, and no member's results depend on the others or on their number.
#pragma once

#include "core/common.h"

namespace fastrl::cuda {

struct Stream {
  int device;
  std::uintptr_t handle;
};

// A reduction has at most this many partial results. How the work is split and added up depends
// only on its size, so the bits are the same in every run and on every GPU.
constexpr Index kMostParts = 256;
// The size, in doubles, of the scratch memory that the loss and Adam need.
constexpr Index kScratchSize = 9 * kMostParts;

}  // namespace fastrl::cuda
