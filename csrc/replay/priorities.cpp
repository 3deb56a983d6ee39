#include "replay/priorities.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fastrl::replay {
namespace {

constexpr Index kChildren = 8;
// The uniform draw takes block 0 of the replay buffer's random stream, and hindsight takes block 1.
constexpr std::uint32_t kPriorityBlock = 2;

double sum_of_children(const double* c) {
  return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]));
}

std::vector<Index> level_sizes(Index leaves) {
  std::vector<Index> sizes{round_up(leaves, kChildren)};
  while (sizes.back() > kChildren) sizes.push_back(round_up(sizes.back() / kChildren, kChildren));
  return sizes;
}

}  // namespace

Index SumTree::size(Index leaves) {
  Index nodes = 0;
  for (const Index size : level_sizes(leaves)) nodes += size;
  return nodes;
}

SumTree::SumTree(double* nodes, Index leaves) {
  for (const Index size : level_sizes(leaves)) {
    levels_.push_back(nodes);
    nodes += size;
  }
}

double SumTree::total() const { return sum_of_children(levels_.back()); }

void SumTree::set(Index node, double value) {
  levels_[0][node] = value;
  for (std::size_t level = 1; level < levels_.size(); ++level) {
    node /= kChildren;
    levels_[level][node] = sum_of_children(levels_[level - 1] + node * kChildren);
  }
}

void SumTree::rebuild() {
  for (std::size_t level = 1; level < levels_.size(); ++level) {
    const Index parents = (levels_[level] - levels_[level - 1]) / kChildren;
    for (Index node = 0; node < parents; ++node) {
      levels_[level][node] = sum_of_children(levels_[level - 1] + node * kChildren);
    }
  }
}

Index SumTree::find(double target) const {
  Index node = 0;
  for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
    const double* children = *level + node * kChildren;
    Index chosen = 0;
    double before_chosen = 0, sum = 0;
    for (Index child = 0; child < kChildren; ++child) {
      if (children[child] > 0 && sum <= target) {
        chosen = child;
        before_chosen = sum;
      }
      sum += children[child];
    }
    target -= before_chosen;
    node = node * kChildren + chosen;
  }
  return node;
}

void add_new(Priorities& p) {
  const Index capacity = p.ring.capacity;
  for (Index env = 0; env < p.ring.envs; ++env) {
    for (Index& count = p.seen[env]; count < p.ring.counts[env]; ++count) {
      p.tree.set(env * capacity + (count + p.phases[env]) % capacity, *p.largest);
    }
  }
}

void choose(const Priorities& p, const PrioritizedBatch& batch, std::uint64_t step, double beta) {
  const Ring& ring = p.ring;
  const double part = p.tree.total() / double(batch.size);
  double smallest = std::numeric_limits<double>::infinity();
  for (Index at = 0; at < batch.size; ++at) {
    const RandomWords bits = philox(batch.key, step, std::uint32_t(at), kPriorityBlock);
    const double uniform = double(std::uint64_t(bits.word[0]) << 21 | bits.word[1] >> 11) * 0x1p-53;
    const Index leaf = batch.leaves[at] = p.tree.find((double(at) + uniform) * part);
    const Index env = leaf / ring.capacity;
    const Index age = (ring.counts[env] - 1 + p.phases[env] - leaf % ring.capacity) % ring.capacity;
    batch.choices[at] = ring.starts[env + 1] - 1 - age;
    smallest = std::min(smallest, p.tree.get(leaf));
  }
  for (Index at = 0; at < batch.size; ++at) {
    batch.weights[at] = std::pow(float(smallest / p.tree.get(batch.leaves[at])), float(beta));
  }
}

void update(Priorities& p, const TdErrors& td) {
  std::vector<float> found(td.batch);
  for (Index at = 0; at < td.batch; ++at) {
    double sum = 0;
    for (Index critic = 0; critic < td.critics; ++critic) {
      sum += std::abs(td.errors[critic * td.batch + at]);
    }
    // Priorities are float32, so that they can be saved exactly in half the space.
    found[at] = std::pow(float(sum / double(td.critics) + td.epsilon), float(td.alpha));
    // The trainer reports a critic that has diverged. Until then, the tree must stay usable.
    if (!std::isfinite(found[at])) found[at] = float(*p.largest);
    p.tree.set_without_sums(td.leaves[at], 0);
  }
  for (Index at = 0; at < td.batch; ++at) {
    p.tree.set(td.leaves[at], std::max(p.tree.get(td.leaves[at]), double(found[at])));
    *p.largest = std::max(*p.largest, double(found[at]));
  }
}

}  // namespace fastrl::replay
