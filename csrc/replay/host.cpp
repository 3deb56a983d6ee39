#include "replay/host.h"

#include <cstring>

namespace fastrl::replay {
namespace {

// Most rows are a few floats, for which a call of memcpy takes longer than the copy.
void copy_row(char* target, const char* source, Index bytes) {
  constexpr Index kWord = 4, kLongestByWords = 16;
  if (bytes > kLongestByWords || bytes % kWord) {
    std::memcpy(target, source, bytes);
    return;
  }
  for (Index at = 0; at < kLongestByWords; at += kWord) {
    if (at < bytes) std::memcpy(target + at, source + at, kWord);
  }
}

void add_transition(const Ring& ring, const Pool& pool, const Steps& steps, Index env, Index at) {
  const Column& observations = steps.columns[0];
  const Index bytes = observations.row_bytes, count = ring.counts[env]++;
  const Index row = ring.row(env, count), next_row = ring.row(env, count + 1);
  if (count > 0) {
    Code& before = ring.codes[ring.row(env, count - 1)];
    const char* produced = observations.table + row * bytes;
    if (before != 0 || std::memcmp(produced, observations.values + at * bytes, bytes) != 0) {
      const Code place = pool.free_places[--*pool.free_count];
      copy_row(pool.finals + place * bytes, produced, bytes);
      before |= (place + 1) << kFlagBits;
    }
  }
  if (const Code dropped = ring.codes[next_row] >> kFlagBits) {
    pool.free_places[(*pool.free_count)++] = dropped - 1;
  }
  ring.codes[next_row] = 0;
  ring.codes[row] =
      (steps.terminated[at] ? kTerminated : 0) | (steps.truncated[at] ? kTruncated : 0);
  ring.rewards[row] = steps.rewards[at];
  for (const Column& column : steps.columns) {
    const Index size = column.row_bytes;
    copy_row(column.table + row * size, column.values + at * size, size);
  }
  copy_row(observations.table + next_row * bytes, steps.next_observations + at * bytes, bytes);
}

}  // namespace

Index add(const Ring& ring, const Pool& pool, const Steps& steps, Index step) {
  for (; step < steps.count && *pool.free_count >= ring.envs; ++step) {
    for (Index env = 0, at = step * ring.envs; env < ring.envs; ++env, ++at) {
      if (steps.valid[at]) add_transition(ring, pool, steps, env, at);
    }
  }
  for (Index env = 0; env < ring.envs; ++env) {
    ring.starts[env + 1] = ring.starts[env] + least(ring.counts[env], ring.capacity);
  }
  return step;
}

void sample(const Ring& ring, const Draw& draw, const std::vector<Copy>& copies) {
  const Index count = draw.length * draw.batch;
  for (Index at = 0; at < count; ++at) pick(ring, draw, at);
  for (const Copy copy : copies) {
    for (Index at = 0; at < count; ++at) {
      copy_row(copy.target + at * copy.target_stride, copy.source(draw, at), copy.row_bytes);
    }
  }
}

}  // namespace fastrl::replay
