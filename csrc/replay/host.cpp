#include "replay/host.h"

#include <cstring>
#include <type_traits>

namespace fastrl::replay {
namespace {

// Most rows are a few floats, for which a call of memcpy takes longer than the copy.
// So this passes those sizes to `body` as constants.
template <class Body>
FASTRL_INLINE void with_row_size(Index bytes, const Body& body) {
  switch (bytes) {
    case 4:
      return body(std::integral_constant<Index, 4>{});
    case 8:
      return body(std::integral_constant<Index, 8>{});
    case 12:
      return body(std::integral_constant<Index, 12>{});
    case 16:
      return body(std::integral_constant<Index, 16>{});
    default:
      return body(bytes);
  }
}

void copy_row(char* target, const char* source, Index bytes) {
  with_row_size(bytes, [&](auto size) { std::memcpy(target, source, size); });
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

// `ring` and `draw` are passed by value. A write of bytes may alias anything, so the compiler would
// read references again after each one.
void sample(Ring ring, Draw draw, const std::vector<Copy>& copies) {
  const Index count = draw.length * draw.batch;
  for (Index at = 0; at < count; ++at) pick(ring, draw, at);
  for (const Copy copy : copies) {
    with_row_size(copy.row_bytes, [&](auto bytes) {
      for (Index at = 0; at < count; ++at) {
        std::memcpy(copy.target + at * copy.target_stride, copy.source(draw, at), bytes);
      }
    });
  }
}

}  // namespace fastrl::replay
