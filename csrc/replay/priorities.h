// Prioritised replay (Schaul et al. 2016) on the CPU: a sum tree over a ring's transitions.
#pragma once

#include <vector>

#include "replay/ring.h"

namespace fastrl::replay {

// Each node is the sum of eight children, which fill one cache line. A node is always summed afresh
// from its children, so no rounding error builds up, and the leaves alone decide the whole tree.
class SumTree {
 public:
  // The number of nodes that a tree of this many leaves needs. The leaves come first.
  static Index size(Index leaves);

  SumTree(double* nodes, Index leaves);

  double total() const;
  double get(Index leaf) const { return levels_[0][leaf]; }
  void set(Index leaf, double value);
  // A call of `set` for the same leaf must follow.
  void set_without_sums(Index leaf, double value) { levels_[0][leaf] = value; }
  // Sums every node, after the leaves have been written directly.
  void rebuild();
  // The leaf in which the running sum passes `target`. It is never a leaf of 0, whatever the
  // rounding, as long as the total is positive.
  Index find(double target) const;

 private:
  std::vector<double*> levels_;  // The last one has the root's children.
};

// Transition `count` of environment `env` has leaf env * capacity + (count + phase) % capacity. So
// a new transition takes the leaf of the one that it displaces. The phases let a ring that has been
// loaded, and counts from 0 again, keep its leaves.
struct Priorities {
  Ring ring;
  SumTree tree;
  const Index* phases;  // [envs]
  Index* seen;          // [envs]: how many of each environment's transitions have a priority.
  double* largest;      // The largest priority so far.
};

// Gives the largest priority to the transitions that the ring has gained.
void add_new(Priorities& priorities);

struct PrioritizedBatch {
  Index size;
  std::uint64_t key;
  Index* leaves;
  Index* choices;  // For Draw::choices.
  float* weights;  // (N * probability)^-beta, divided by the largest in the batch.
};

// Cuts the total priority into equal parts, and draws one transition from each.
void choose(const Priorities& priorities, const PrioritizedBatch& batch, std::uint64_t step,
            double beta);

struct TdErrors {
  Index critics, batch;
  const Index* leaves;  // [batch]
  const float* errors;  // [critics, batch]
  double alpha, epsilon;
};

// Sets each priority to (mean |error| + epsilon)^alpha. A transition that was drawn several times
// gets the largest of its priorities.
void update(Priorities& priorities, const TdErrors& errors);

}  // namespace fastrl::replay
