// How an MLP is described to the compiled networks, on the CPU and on a GPU.
#pragma once

#include <array>

#include "nn/layers/activation_math.h"

namespace fastrl {

struct LayerSpec {
  static constexpr int kInput = -1;
  static constexpr int kNothing = -2;   // A layer of biases alone, such as a learned log-std.
  static constexpr int kConstant = -3;  // Biases that are no parameters, but among the constants.

  int source;  // An earlier layer, or one of the above.
  Index outputs;
  Activation activation;
};

enum Head { kPolicyHead, kLogStdHead, kValueHead, kHeadCount };
constexpr int kNoHead = -1;
constexpr const char* kHeadNames[kHeadCount] = {"policy", "log_std", "value"};

template <class T>
using PerHead = std::array<T, kHeadCount>;

// A bit for each head that has a table.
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

// The inputs are the first of a row's `size` floats. It may also hold a mask for the first
// `mask_size` outputs of the policy, which become minus infinity where that is zero.
struct RowLayout {
  Index size, first_mask, mask_size;
};

}  // namespace fastrl
