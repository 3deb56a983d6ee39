// Shuffling and gathering the rows of a rollout, whatever their type.
#pragma once

#include "core/common.h"

namespace fastrl {

// A uniform permutation in place, fixed by (key, step).
void shuffle(Index* indices, Index count, std::uint64_t key, std::uint64_t step);

void gather(const char* table, Index row_bytes, Rows rows, char* target, int threads);

}  // namespace fastrl
