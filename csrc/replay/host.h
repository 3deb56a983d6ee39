// Adding to replay memory on the CPU, and drawing from it.
#pragma once

#include <vector>

#include "replay/ring.h"

namespace fastrl::replay {

struct Pool {
  char* finals;
  Code* free_places;  // A stack.
  Index* free_count;
};

// One field of the ring, and its time-major [steps, envs] values to add.
struct Column {
  char* table;
  const char* values;
  Index row_bytes;
};

struct Steps {
  Index count;
  std::vector<Column> columns;  // The observations come first.
  const char* next_observations;
  const float* rewards;
  const Flag *terminated, *truncated, *valid;
};

// From step `first` on, while the pool has room for each. Returns the step that it got to.
Index add(const Ring& ring, const Pool& pool, const Steps& steps, Index first);

void sample(const Ring& ring, const Draw& draw, const std::vector<Copy>& copies);

}  // namespace fastrl::replay
