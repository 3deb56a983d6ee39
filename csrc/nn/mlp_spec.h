// The heads and the inputs of a compiled network, on the CPU or on a GPU, and the layers of a
// GPU's.
#pragma once

#include <array>

#include "nn/layers/activation_math.h"

namespace fastrl {

struct LayerSpec {
  static constexpr int kInput = -1;
  static constexpr int kNothing = -2;  // A layer of biases alone, such as a learned log-std.
  // Biases that are not trained, and are stored among the constants.
  static constexpr int kConstant = -3;

  int source;  // An earlier layer, or one of the above.
  Index outputs;
  Activation activation;
};

enum Head { kPolicyHead, kLogStdHead, kValueHead, kHeadCount };
constexpr int kNoHead = -1;
constexpr const char* kHeadNames[kHeadCount] = {"policy", "log_std", "value"};

template <class T>
using PerHead = std::array<T, kHeadCount>;

// A bit for each head whose entry is set.
template <class Pointer>
unsigned heads_of(const PerHead<Pointer>& tables) {
  unsigned heads = 0;
  for (int head = 0; head < kHeadCount; ++head) heads |= tables[head] ? 1u << head : 0;
  return heads;
}

// Applied to the inputs on their way in: clamp((x - shift) * scale, -limit, limit).
struct InputScaling {
  const float *shift = nullptr, *scale = nullptr, *limit = nullptr;
};

// An input row has `size` floats, and begins with the network's inputs. It may also hold an action
// mask for the policy's first `mask_size` outputs, which become minus infinity where the mask is
// zero.
struct RowLayout {
  Index size, first_mask, mask_size;
};

}  // namespace fastrl
