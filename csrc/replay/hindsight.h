// Chooses the goals of hindsight experience replay (Andrychowicz et al. 2017), on the CPU.
#pragma once

#include "replay/ring.h"

namespace fastrl::replay {

// Where the new goal was achieved: at this step or a later one of its episode, at the episode's
// last step, or at any of its steps. Only the steps that can still be sampled count.
enum class GoalStrategy { kFuture, kFinal, kEpisode };

struct Goals {
  GoalStrategy strategy;
  Index n_sampled_goal;  // The number of relabelled samples for each real one.
  std::uint64_t key;
  Index batch;
  const Index* rows;  // The drawn transitions.
  Index* samples;     // The entries of the batch to relabel.
  Index* goal_rows;   // The observation that has each one's goal, encoded like Draw::next_rows.
};

// Returns the number of samples to relabel.
Index choose_goals(const Ring& ring, const Goals& goals, std::uint64_t step);

}  // namespace fastrl::replay
