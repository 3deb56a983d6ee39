// The built-in MLP on a GPU, for networks that fit in a block's shared memory.
//
// The network is split into towers: chains of dense layers from the inputs to some of the heads. An
// actor and a critic are two towers, and a shared trunk is one. A block runs one tower, so only
// that tower's weights need to fit. The heads of a tower all read the same features, so together
// they form its last layer.
#pragma once

#include <vector>

#include "core/cuda.h"
#include "nn/layers/activation_math.h"
#include "nn/mlp_spec.h"

namespace fastrl::cuda {

// A block takes this many samples at a time. Its activations lie in shared memory as
// tile[feature * kTilePitch + sample]. The padding puts neighbouring features in different banks.
constexpr int kTileSamples = 64, kTilePitch = kTileSamples + 4;

// Some outputs of a layer, and where their parameters lie in the flat buffer.
struct OutputGroup {
  static constexpr int kNone = -1;

  int first, count;
  int weights;  // kNone for biases alone, such as a learned log-std.
  int biases;
  bool is_constant;  // Its biases are among the constants, and are not trained.
};

// In shared memory, widths are padded with zeros to multiples of 4, for 16-byte loads.
struct FusedLayer {
  int inputs, padded_inputs, padded_outputs;
  Activation activation;
  int weights_at;  // In shared memory: [padded_outputs, padded_inputs], and then the biases.
  int inputs_at;   // The first of its inputs among the tile's features. Its outputs follow them.
  int group_count;
  OutputGroup groups[kHeadCount];

  FASTRL_INLINE int outputs_at() const { return inputs_at + padded_inputs; }
  FASTRL_INLINE int biases_at() const { return weights_at + padded_outputs * padded_inputs; }
};

struct Tower {
  static constexpr int kMostLayers = 8;

  int depth;
  FusedLayer layers[kMostLayers];
  int head_at[kHeadCount];  // Among the last layer's outputs, or kNoHead.

  FASTRL_INLINE const FusedLayer& last() const { return layers[depth - 1]; }
  FASTRL_INLINE bool has(int head) const { return head_at[head] != kNoHead; }
  FASTRL_INLINE int weight_floats() const { return last().biases_at() + last().padded_outputs; }
};

// The shared memory of a tower with these layer widths, from its inputs to its heads. It holds the
// weights, every layer's activations, the heads' gradients, and the tile's row numbers.
Index tower_shared_bytes(const std::vector<Index>& widths);

// The most shared memory, in bytes, that a block can ask for on that device.
int shared_memory_limit(int device);

struct FusedMlp {
  static constexpr int kMostTowers = 2;

  Index members;
  int inputs, row_size, first_mask, mask_size;  // As in RowLayout.
  int head_sizes[kHeadCount];
  int parameter_count, constant_count;
  const float *parameters, *constants;  // [members, their count]
  InputScaling scaling;                 // [members, inputs]
  int shared_bytes;
  int tower_count;
  Tower towers[kMostTowers];

  FASTRL_INLINE const Tower& tower_of(int head) const {
    return towers[towers[0].has(head) ? 0 : 1];
  }
};

// Splits a tree of layers, as the CPU's Mlp takes it, into towers. It leaves the pointers null, and
// throws if the network has no such form.
FusedMlp plan_towers(Index inputs, const std::vector<LayerSpec>& layers, PerHead<int> heads,
                     RowLayout row);

// Evaluates the heads whose outputs are not null, each [members, rows, its size].
struct ForwardPass {
  Index rows;
  const float* inputs;  // [members, rows, row_size]
  float* outputs[kHeadCount];
};
void forward(const FusedMlp& mlp, const ForwardPass& pass, Stream stream);

// Where the policy's samples go. Each environment's noise depends on its member's key, the step,
// and its own number, which counts from `first_env`. The CPU draws the same noise.
struct PolicySamples {
  const Index* keys;  // [members]
  std::uint32_t first_env;
  std::uint64_t step;
  Index* classes;  // For Discrete actions, or else `actions`.
  float *actions, *log_probs;
};

// One step of the policy in one launch: normalises the observations, runs the actor and samples.
void act(const FusedMlp& mlp, Index envs, const float* observations, const PolicySamples& samples,
         Stream stream);

}  // namespace fastrl::cuda
