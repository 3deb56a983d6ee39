#include "replay/hindsight.h"

namespace fastrl::replay {
namespace {

// The uniform draw takes block 0 of the replay buffer's random stream.
constexpr std::uint32_t kGoalBlock = 1;

// Returns the slot of the step whose outcome becomes the goal of the step in `slot`.
Index goal_slot(const Ring& ring, GoalStrategy strategy, Index env, Index slot,
                std::uint32_t random) {
  const Code* codes = ring.codes + env * ring.slots;
  const Index newer = ((ring.counts[env] - 1 - slot) % ring.slots + ring.slots) % ring.slots;
  const Index older = least(ring.counts[env], ring.capacity) - 1 - newer;
  Index after = 0, before = 0;
  for (Index last = slot; after < newer && codes[last] == 0; ++after) {
    last = last + 1 == ring.slots ? 0 : last + 1;
  }
  if (strategy == GoalStrategy::kFinal) return (slot + after) % ring.slots;
  if (strategy == GoalStrategy::kEpisode) {
    for (Index first = slot; before < older; ++before) {
      first = first == 0 ? ring.slots - 1 : first - 1;
      if (codes[first] != 0) break;
    }
  }
  return (slot + ring.slots - before + random % (before + 1 + after)) % ring.slots;
}

}  // namespace

Index choose_goals(const Ring& ring, const Goals& goals, std::uint64_t step) {
  // The real samples are spread evenly from a random start, because a prioritised batch is sorted.
  const std::uint64_t period = std::uint64_t(goals.n_sampled_goal) + 1;
  const std::uint64_t first_real = philox(goals.key, step, 0, kGoalBlock).word[1] % period;
  Index count = 0;
  for (Index at = 0; at < goals.batch; ++at) {
    if (std::uint64_t(at) % period == first_real) continue;
    const Index env = goals.rows[at] / ring.slots;
    const std::uint32_t random = philox(goals.key, step, std::uint32_t(at), kGoalBlock).word[0];
    const Index slot = goal_slot(ring, goals.strategy, env, goals.rows[at] % ring.slots, random);
    const Code code = ring.codes[ring.row(env, slot)];
    goals.samples[count] = at;
    goals.goal_rows[count++] = code > kFlags ? -Index(code >> kFlagBits) : ring.row(env, slot + 1);
  }
  return count;
}

}  // namespace fastrl::replay
