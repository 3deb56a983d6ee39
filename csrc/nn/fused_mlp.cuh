// One block's pass through one tower of one member. The kernels for the forward pass, the rollout
// and the update are all built from it.
#pragma once

#include <algorithm>

#include "nn/layers/dense.cuh"
#include "ops/distributions/sampling.cuh"

namespace fastrl::cuda {

// All threads of the block call each method together, unless it takes a single sample.
class TowerPass {
 public:
  __device__ __forceinline__ TowerPass(const FusedMlp& mlp, const Tower& tower, Index member)
      : mlp_(mlp),
        tower_(tower),
        member_(member),
        rows_(reinterpret_cast<Index*>(dynamic_shared_memory())),
        weights_(reinterpret_cast<float*>(rows_ + kTileSamples)),
        tile_(weights_ + tower.weight_floats()) {}

  // The barrier in `select_rows` must come before the weights are used.
  __device__ __forceinline__ void load_weights() const {
    const float* parameters = mlp_.parameters + member_ * mlp_.parameter_count;
    const float* constants = mlp_.constants + member_ * mlp_.constant_count;
    for (int i = 0; i < tower_.depth; ++i) {
      load_layer(tower_.layers[i], parameters, constants, weights_);
    }
  }

  // Chooses the input rows that are the tile's samples. Thread i may still be using row(i).
  __device__ __forceinline__ void select_rows(Rows rows) const {
    if (threadIdx.x < rows.count) rows_[threadIdx.x] = rows[threadIdx.x];
    __syncthreads();
  }

  __device__ __forceinline__ Index row(int sample) const { return rows_[sample]; }

  // Gathers and normalises the `count` selected rows of `table`, and runs every layer. The samples
  // from there up to `padded_count`, a multiple of 4, get inputs of zero.
  __device__ __forceinline__ void forward(const float* table, int count, int padded_count) const {
    const int width = tower_.layers[0].padded_inputs;
    for (int at = threadIdx.x; at < padded_count * width; at += kBlock) {
      const int sample = at / width, input = at % width;
      const bool exists = sample < count && input < mlp_.inputs;
      tile_[input * kTilePitch + sample] =
          exists ? normalized(table[rows_[sample] * mlp_.row_size + input], input) : 0.0f;
    }
    __syncthreads();
    for (int i = 0; i < tower_.depth; ++i) {
      dense_forward(tower_.layers[i], weights_, padded_count / 4, tile_);
      __syncthreads();
    }
  }

  // Adds the tile's gradient to `gradient`, from those that the caller has put in `d_outputs`.
  // Each layer's gradient takes the place of its activations.
  __device__ __forceinline__ void backward(PartialGradient gradient) const {
    const float* d_y = &d_outputs(0)[0];
    for (int i = tower_.depth - 1; i >= 0; --i) {
      const FusedLayer& layer = tower_.layers[i];
      __syncthreads();
      dense_parameter_gradients(layer, tile_, d_y, gradient);
      __syncthreads();
      if (i == 0) break;
      dense_input_gradients(layer, tower_.layers[i - 1].activation, weights_, d_y, tile_);
      d_y = tile_ + layer.inputs_at * kTilePitch;
    }
  }

  // One sample's outputs at one head.
  __device__ __forceinline__ math::Strided<const float> head(int which, int sample) const {
    return {head_data(which, sample), kTilePitch};
  }

  // One sample's gradients for all of the last layer's outputs. Sampling uses them as scratch.
  __device__ __forceinline__ math::Strided<float> d_outputs(int sample) const {
    const FusedLayer& last = tower_.last();
    return {tile_ + (last.outputs_at() + last.padded_outputs) * kTilePitch + sample, kTilePitch};
  }

  __device__ __forceinline__ math::Strided<float> d_head(int which, int sample) const {
    return {&d_outputs(sample)[tower_.head_at[which]], kTilePitch};
  }

  // Sets the logits of one sample's forbidden actions to minus infinity.
  __device__ __forceinline__ void apply_mask(const float* table, int sample) const {
    const float* mask = table + rows_[sample] * mlp_.row_size + mlp_.first_mask;
    for (int i = 0; i < mlp_.mask_size; ++i) {
      if (mask[i] == 0) head_data(kPolicyHead, sample)[i * kTilePitch] = -INFINITY;
    }
  }

  // One sample's Gaussian. Its inverse standard deviations are stored where the log-std's gradient
  // will go.
  __device__ __forceinline__ math::Gaussian<float> gaussian(int sample) const {
    return {head(kPolicyHead, sample), head(kLogStdHead, sample), d_head(kLogStdHead, sample),
            mlp_.head_sizes[kPolicyHead]};
  }

  // Room for at least 12 * kTilePitch floats, once the last tile is done.
  __device__ __forceinline__ float* spare_memory() const { return tile_; }

 private:
  __device__ __forceinline__ float* head_data(int which, int sample) const {
    return tile_ + (tower_.last().outputs_at() + tower_.head_at[which]) * kTilePitch + sample;
  }

  __device__ __forceinline__ float normalized(float value, int input) const {
    const InputScaling& scaling = mlp_.scaling;
    if (!scaling.shift) return value;
    const Index at = member_ * mlp_.inputs + input;
    const float limit = scaling.limit[at];
    const float scaled = (value - scaling.shift[at]) * scaling.scale[at];
    return math::at_most(math::at_least(scaled, -limit), limit);
  }

  const FusedMlp& mlp_;
  const Tower& tower_;
  Index member_;
  Index* rows_;
  float *weights_, *tile_;
};

// The environments of one member that a block looks after.
struct EnvGroup {
  Index member, first;
  int count;

  // Block b's group, when each of a member's blocks takes `size` of its `envs` environments.
  __device__ __forceinline__ EnvGroup(Index envs, int size) {
    const Index blocks_per_member = ceil_div(envs, size);
    member = blockIdx.x / blocks_per_member;
    first = blockIdx.x % blocks_per_member * size;
    count = int(least(size, envs - first));
  }

  // Small groups spread a few thousand environments over all multiprocessors. The size changes no
  // result.
  static int size_for(Index all_envs) {
    constexpr Index kEnoughBlocks = 128, kSmallest = 8;
    return power_of_two(std::max(ceil_div(all_envs, kEnoughBlocks), kSmallest), kTileSamples);
  }
};

// Samples the group's actions for the `step`-th step after samples.step. `observations` is the
// member's tensor, of which the pass has selected the group's rows. Thread i writes the action of
// the group's environment i, to row first_row + i. This is not inlined, since every environment's
// rollout kernel calls it.
inline __device__ __noinline__ void sample_policy(const FusedMlp& mlp, const PolicySamples& samples,
                                                  EnvGroup group, const float* observations,
                                                  Index step, Index first_row) {
  const TowerPass pass(mlp, mlp.tower_of(kPolicyHead), group.member);
  pass.forward(observations, group.count, int(round_up(group.count, 4)));
  const int sample = threadIdx.x;
  if (sample >= group.count) return;

  const Index row = first_row + sample, size = mlp.head_sizes[kPolicyHead];
  const NoiseSource noise{{std::uint64_t(samples.keys[group.member]), samples.first_env},
                          samples.step + step,
                          group.first + sample};
  const math::Strided<float> scratch = pass.d_head(kPolicyHead, sample);
  if (samples.classes) {
    pass.apply_mask(observations, sample);
    samples.log_probs[row] = sample_categorical(pass.head(kPolicyHead, sample), size, noise,
                                                scratch, samples.classes[row]);
  } else {
    samples.log_probs[row] =
        sample_gaussian(pass.gaussian(sample), noise, scratch, samples.actions + row * size);
  }
}

}  // namespace fastrl::cuda
