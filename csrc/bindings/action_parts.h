#pragma once

#include <memory>

#include "bindings/bindings.h"
#include "ops/distributions/action_parts.h"

namespace fastrl {

// The number of classes of each discrete part. Without any, the action is one class or one vector.
using SegmentSizes = std::vector<Index>;

struct BoundParts : ActionParts {
  BoundParts() = default;
  BoundParts(Index size, bool gaussian, const SegmentSizes& sizes) {
    checked_action_size(size);
    if (sizes.empty()) {
      (gaussian ? dims : logits) = size;
      segments = !gaussian;
      return;
    }
    memory_ = std::make_shared<std::vector<int>>();
    for (const Index classes : sizes) {
      logits += checked_action_size(classes);
      require(logits <= size, "the segments have more than the policy's ", size, " outputs");
      memory_->push_back(int(logits));
    }
    segments = Index(sizes.size());
    dims = size - logits;
    ends = memory_->data();
    require(gaussian == (dims > 0), "the segments have ", logits, " of the policy's ", size,
            " outputs, ", gaussian ? "which leaves no means" : "and the rest have no log_std");
  }

  // Whether the action is a single class. Such actions are int64, and all others are float vectors.
  bool is_one_class() const { return segments == 1 && !ends; }

 private:
  std::shared_ptr<std::vector<int>> memory_;
};

}  // namespace fastrl
