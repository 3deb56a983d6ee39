// Adds to the replay buffer on the CPU, and samples from it.
#pragma once

#include <vector>

#include "replay/ring.h"

namespace fastrl::replay {

// Adds the steps from `first` on, for as long as the pool has a free place for every environment.
// Returns the first step that it did not add.
Index add(const Ring& ring, const Pool& pool, const Steps& steps, Index first);

void sample(Ring ring, Draw draw, const std::vector<Copy>& copies);

}  // namespace fastrl::replay
