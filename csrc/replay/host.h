// Adding to replay memory on the CPU, and drawing from it.
#pragma once

#include <vector>

#include "replay/ring.h"

namespace fastrl::replay {

// From step `first` on, while the pool has room for each. Returns the step that it got to.
Index add(const Ring& ring, const Pool& pool, const Steps& steps, Index first);

void sample(const Ring& ring, const Draw& draw, const std::vector<Copy>& copies);

}  // namespace fastrl::replay
