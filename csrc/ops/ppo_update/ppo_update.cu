// The kernels of PPO's fused update, and the loop that launches them.
#include "nn/fused_mlp.cuh"
#include "ops/adam/adam_cuda.h"
#include "ops/ppo_loss/ppo_loss_math.h"
#include "ops/ppo_update/permutation_math.h"
#include "ops/ppo_update/ppo_update_cuda.h"

namespace fastrl::cuda {
namespace {

using math::WeightedSums;

enum Stat { kLoss, kPolicyLoss, kValueLoss, kEntropy, kApproxKl, kClipFraction, kBoundsLoss };
constexpr int kStats = PpoTables::kMostStats;
static_assert(kApproxKl == StepControl::kApproxKl && kBoundsLoss + 1 == kStats);

struct AddSums {
  __device__ WeightedSums operator()(const WeightedSums& a, const WeightedSums& b) const {
    return {a.weight + b.weight, a.weight_squared + b.weight_squared, a.value + b.value,
            a.value_squared + b.value_squared};
  }
};

// WeightedSums has default values, which a __shared__ array may not.
struct ValueSums {
  double count, values, squares;

  __device__ ValueSums operator+(const ValueSums& other) const {
    return {count + other.count, values + other.values, squares + other.squares};
  }
};

// A block takes one part of one minibatch of one member.
FASTRL_KERNEL(kBlock)
begin_epoch(const __grid_constant__ PpoUpdate u, const std::uint64_t shuffle) {
  const Minibatches& split = u.minibatches;
  const Index parts = split.advantage_parts(), part = blockIdx.x % parts;
  const Index minibatch = blockIdx.x / parts % split.count(),
              member = blockIdx.x / parts / split.count();
  const math::Permutation permutation(split.rows, std::uint64_t(u.keys[member]), shuffle);
  const bool shuffles = split.count() > 1;

  ValueSums sums{};
  for (Index place = split.start(minibatch) + part * kBlock + threadIdx.x;
       place < split.start(minibatch + 1); place += parts * kBlock) {
    const Index row = u.rows[shuffles ? permutation[place] : place];
    u.order[member * split.rows + place] = row;
    if (!u.tables.normalize_advantage) continue;
    const double advantage = u.tables.advantages[member * u.tables.rows + row];
    sums = sums + ValueSums{1, advantage, advantage * advantage};
  }
  sums = merged_over_block(sums, Add{});
  if (threadIdx.x != 0) return;
  u.advantage_sums[blockIdx.x] = {sums.count, sums.count, sums.values, sums.squares};
}

__device__ math::Standardization advantage_standardization(const PpoUpdate& u, Index member,
                                                           Index minibatch) {
  if (!u.tables.normalize_advantage) return {};
  const Index parts = u.minibatches.advantage_parts();
  const WeightedSums* of_parts =
      u.advantage_sums + (member * u.minibatches.count() + minibatch) * parts;
  WeightedSums sums;
  for (Index part = 0; part < parts; ++part) sums = AddSums{}(sums, of_parts[part]);
  return math::standardization(sums, 0);
}

// The loss of one sample, in the thread of that number. It sets the gradients of the tower's heads
// and adds to the statistics. Nothing is divided by the minibatch's size until Adam's step.
struct SampleLoss {
  const FusedMlp& mlp;
  const PpoTables& tables;
  const PpoCoefficients& coefficients;
  const TowerPass& pass;
  int sample;
  Index at;  // The sample's index in `tables`.
  float (&stats)[kStats];

  // Returns the loss's derivative by the action's log-probability.
  __device__ __forceinline__ float surrogate(float log_prob, float entropy, float advantage) const {
    const auto term = math::clipped_surrogate(log_prob - tables.old_log_probs[at], advantage,
                                              float(coefficients.clip_range));
    stats[kLoss] += term.loss - float(coefficients.ent_coef) * entropy;
    stats[kPolicyLoss] += term.loss;
    stats[kEntropy] += entropy;
    stats[kApproxKl] += term.approx_kl;
    stats[kClipFraction] += term.clipped;
    return term.d_log_prob;
  }

  __device__ __forceinline__ void categorical_policy(float advantage) const {
    const math::Categorical<float> policy(pass.head(kPolicyHead, sample),
                                          pass.d_head(kPolicyHead, sample),
                                          mlp.head_sizes[kPolicyHead]);
    const float action = float(tables.classes[at]);
    const float d_log_prob = surrogate(policy.log_prob(action), policy.entropy(), advantage);
    policy.backward(action, d_log_prob, -float(coefficients.ent_coef));
  }

  __device__ __forceinline__ void gaussian_policy(float advantage) const {
    const math::Gaussian<float> policy = pass.gaussian(sample);
    const math::Strided<const float> action{tables.actions + at * policy.size, 1};
    const math::Strided<float> d_mean = pass.d_head(kPolicyHead, sample);
    policy.invert();
    const float d_log_prob =
        surrogate(policy.log_prob(action, d_mean), policy.entropy(), advantage);
    policy.backward(action, d_log_prob, -float(coefficients.ent_coef), d_mean,
                    pass.d_head(kLogStdHead, sample));

    const float bounds_coef = float(coefficients.bounds_coef);
    for (Index i = 0; tables.bounds_centre && i < policy.size; ++i) {
      const float scale = tables.bounds_scale[i];
      const float excess =
          math::excess_over_bounds((policy.mean[i] - tables.bounds_centre[i]) * scale);
      stats[kLoss] += bounds_coef * excess * excess;
      stats[kBoundsLoss] += excess * excess;
      d_mean[i] += 2 * bounds_coef * excess * scale;
    }
  }

  __device__ __forceinline__ void value() const {
    const float value = pass.head(kValueHead, sample)[0], target = tables.returns[at];
    const auto error = tables.old_values
                           ? math::clipped_squared_error(value, target, tables.old_values[at],
                                                         float(coefficients.clip_range_vf))
                           : math::squared_error(value, target);
    stats[kLoss] += float(coefficients.vf_coef) * error.loss;
    stats[kValueLoss] += error.loss;
    pass.d_head(kValueHead, sample)[0] = float(coefficients.vf_coef) * error.d_value;
  }
};

// A block takes one tower of one member through every `parts`-th tile of the minibatch.
FASTRL_SHARING_KERNEL(kBlock, 2)
differentiate_tiles(const __grid_constant__ FusedMlp mlp, const __grid_constant__ PpoUpdate u,
                    const Index minibatch, const Index start, const int samples, const int parts) {
  const int member_part = blockIdx.x / mlp.tower_count, sample = threadIdx.x;
  const int member = member_part / parts, part = member_part % parts;
  if (u.adam.controls[member].stopped) return;
  const PpoTables& tables = u.tables;
  const Tower& tower = mlp.towers[blockIdx.x % mlp.tower_count];
  const TowerPass pass(mlp, tower, member);
  pass.load_weights();

  const bool trains_policy = tables.advantages && tower.has(kPolicyHead);
  const bool trains_value = tables.returns && tower.has(kValueHead);
  const math::Standardizer<float> standardized(trains_policy && sample < kTileSamples
                                                   ? advantage_standardization(u, member, minibatch)
                                                   : math::Standardization{});
  const float* observations = tables.observations + member * tables.rows * mlp.row_size;
  float* gradient = u.partial_gradients + Index(member_part) * mlp.parameter_count;
  float stats[kStats] = {};

  for (int first = part * kTileSamples; first < samples; first += parts * kTileSamples) {
    const int count = int(least(kTileSamples, samples - first));
    pass.select_rows({u.order, member * u.minibatches.rows + start + first, count});
    pass.forward(observations, count, kTileSamples);
    if (sample < kTileSamples) {
      for (int i = 0; i < tower.last().padded_outputs; ++i) pass.d_outputs(sample)[i] = 0;
    }
    if (sample < count) {
      const Index at = member * tables.rows + pass.row(sample);
      const SampleLoss loss{mlp, tables, tables.coefficients[member], pass, sample, at, stats};
      if (trains_policy && tables.classes) {
        pass.apply_mask(observations, sample);
        loss.categorical_policy(standardized(tables.advantages[at]));
      } else if (trains_policy) {
        loss.gaussian_policy(standardized(tables.advantages[at]));
      }
      if (trains_value) loss.value();
    }
    pass.backward({gradient, first == part * kTileSamples});
  }

  float* of_threads = pass.spare_memory();
  if (sample < kTileSamples) {
#pragma unroll
    for (int i = 0; i < kStats; ++i) of_threads[sample * kStats + i] = stats[i];
  }
  __syncthreads();
  if (threadIdx.x >= kStats) return;
  float total = 0;
  for (int thread = 0; thread < kTileSamples; ++thread)
    total += of_threads[thread * kStats + threadIdx.x];
  u.partial_stats[Index(blockIdx.x) * kStats + threadIdx.x] = total;
}

// A warp's worth of neighbouring sums go to a block, whose warps each add some of the parts.
constexpr int kSumsPerBlock = 32;

FASTRL_KERNEL(kBlock)
add_partial_gradients(const __grid_constant__ PpoUpdate u, const int towers, const int samples,
                      const int parts) {
  const Index parameters = u.adam.size, size = parameters + u.tables.stat_count() + 1;
  const Index blocks_per_member = ceil_div(size, kSumsPerBlock),
              member = blockIdx.x / blocks_per_member;
  if (u.adam.controls[member].stopped) return;
  const Index entry = blockIdx.x % blocks_per_member * kSumsPerBlock + threadIdx.x % kSumsPerBlock;

  const auto add_own_terms = [](const float* __restrict__ terms, int count, Index stride) {
    float sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x / kSumsPerBlock; i < count; i += kBlock / kSumsPerBlock) {
      sum += terms[i * stride];
    }
    return sum;
  };
  float sum = 0;
  if (entry < parameters) {
    sum =
        add_own_terms(u.partial_gradients + member * parts * parameters + entry, parts, parameters);
  } else if (entry < size - 1) {
    const float* stats = u.partial_stats + member * parts * towers * kStats;
    Index stat = entry - parameters;
    if (u.tables.is_value_loss() && stat != kLoss) stat = kValueLoss;
    sum = add_own_terms(stats + stat, parts * towers, kStats);
  }
  sum = merged_over_block(sum, Add{}, kSumsPerBlock);
  if (threadIdx.x < kSumsPerBlock && entry < size) {
    u.sums[member * size + entry] = entry == size - 1 ? float(samples) : sum;
  }
}

}  // namespace

Index run_update(const FusedMlp& mlp, const PpoUpdate& u, Index epochs, std::uint64_t first_shuffle,
                 const RankExchanges& ranks, Stream stream) {
  const Minibatches& split = u.minibatches;
  const int stat_count = u.tables.stat_count();
  const Index sum_blocks = ceil_div(u.adam.size + stat_count + 1, kSumsPerBlock);
  for (Index epoch = 0; epoch < epochs; ++epoch) {
    launch("begin_epoch", begin_epoch, mlp.members * split.count() * split.advantage_parts(),
           kBlock, stream, u, first_shuffle + epoch);
    if (ranks.add_advantage_sums && u.tables.normalize_advantage) ranks.add_advantage_sums();

    for (Index minibatch = 0; minibatch < split.count(); ++minibatch) {
      const Index start = split.start(minibatch);
      const int samples = int(split.start(minibatch + 1) - start);
      const int parts = int(Minibatches::gradient_parts(samples));
      launch("differentiate_tiles", differentiate_tiles, mlp.members * parts * mlp.tower_count,
             {kBlock, mlp.shared_bytes}, stream, mlp, u, minibatch, start, samples, parts);
      launch("add_partial_gradients", add_partial_gradients, mlp.members * sum_blocks, kBlock,
             stream, u, mlp.tower_count, samples, parts);
      if (ranks.add_gradient_sums) ranks.add_gradient_sums();
      adam_step_from_sums(u.adam, u.sums, stat_count, minibatch + 1 == split.count(), stream);
      if (ranks.has_stopped && ranks.has_stopped()) return epoch + 1;
    }
  }
  return epochs;
}

}  // namespace fastrl::cuda
