// PPO's loss, a thread for each row. Fused: log-probability, ratio, advantage normalisation,
// clipping, value loss, entropy, the statistics and every gradient. One launch before it measures
// the advantages, and one after it adds the blocks' sums.
#include "core/launch.cuh"
#include "ops/distributions/distributions_math.h"
#include "ops/moments/moments_math.h"
#include "ops/ppo_loss/ppo_loss_cuda.h"

namespace fastrl::cuda {
namespace {

struct Advantages {
  math::Spread moments;
  double weight_squared;
};
struct MergeAdvantages {
  __device__ Advantages operator()(const Advantages& a, const Advantages& b) const {
    return {math::pooled(a.moments, b.moments), a.weight_squared + b.weight_squared};
  }
};

struct Stats {
  double policy_loss, value_loss, entropy, approx_kl, clip_fraction;
};
struct AddStats {
  __device__ Stats operator()(const Stats& a, const Stats& b) const {
    return {a.policy_loss + b.policy_loss, a.value_loss + b.value_loss, a.entropy + b.entropy,
            a.approx_kl + b.approx_kl, a.clip_fraction + b.clip_fraction};
  }
};

struct Scratch {
  Advantages advantages[kMostParts];
  Stats stats[kMostParts];
};
static_assert(sizeof(Scratch) <= kScratchSize * sizeof(double));

template <class T>
FASTRL_INLINE bool is_measured(const PpoBatch<T>& batch) {
  return batch.weights || (batch.advantages && batch.normalize_advantage);
}

template <class T>
FASTRL_KERNEL(kBlock)
measure_advantages(const PpoBatch<T> batch, const Index rows, Scratch* const scratch) {
  const MergeAdvantages merge;
  Advantages own{};
  for (Index row = first_index(); row < rows; row += grid_size()) {
    double weight = batch.weights ? batch.weights[row] : 1;
    if (weight < 0 || !is_finite(weight)) weight = NAN;
    own =
        merge(own, {{weight, batch.advantages ? batch.advantages[row] : 0.0, 0}, weight * weight});
  }
  own = merged_over_block(own, merge);
  if (threadIdx.x == 0) scratch->advantages[blockIdx.x] = own;
}

// Every block computes this scale for itself, and gets the same bits by adding in the same order.
template <class T>
__device__ PpoScale scale_of(const PpoBatch<T>& batch, Index rows, const Scratch* scratch) {
  if (!is_measured(batch)) return {1.0 / rows, {}};
  const Advantages own = threadIdx.x < gridDim.x ? scratch->advantages[threadIdx.x] : Advantages{};
  const Advantages all = merged_over_block(own, MergeAdvantages{});
  const math::Spread moments = all.moments;
  PpoScale scale{moments.weight == 0 ? 0 : 1 / moments.weight, {}};
  if (batch.normalize_advantage) {
    scale.advantages = math::standardization(
        {moments.weight, all.weight_squared, 0, moments.squares}, moments.mean);
  }
  return scale;
}

template <class T>
struct MaskedLogits {
  const T* logits;
  const Flag* mask;
  FASTRL_INLINE T operator[](Index i) const { return mask && !mask[i] ? -T(INFINITY) : logits[i]; }
};

// `surrogate(log_prob, entropy)` gives the loss's derivative by the log-probability.
template <class T, class Surrogate>
__device__ __forceinline__ void policy_row(const PpoBatch<T>& batch, const Segments& segments,
                                           const PpoOutputs<T>& out, Index row, T d_entropy,
                                           Surrogate surrogate) {
  const ActionParts& parts = batch.parts;
  const Index first = row * parts.outputs(), first_entry = row * parts.entries();
  const auto each_segment = [&](auto visit) {
    for (int segment = 0, start = 0; segment < parts.segments; start = segments.ends[segment++]) {
      const Index at = first + start, size = segments.ends[segment] - start;
      const Index action =
          batch.classes ? batch.classes[row] : Index(batch.actions[first_entry + segment]);
      const Flag* mask = batch.action_masks ? batch.action_masks + at : nullptr;
      const bool legal = action >= 0 && action < size && (!mask || mask[action]);
      visit(math::Categorical<T, MaskedLogits<T>>({out.policy + at, mask}, {out.d_policy + at, 1},
                                                  size),
            T(action), legal);
    }
  };
  const auto with_gaussian = [&](auto visit) {
    if (!parts.dims) return;
    const Index means = first + parts.logits, first_log_std = row * parts.dims;
    // d_log_std holds the inverse stds until the backward pass, which does not read them.
    visit(math::Gaussian<T>{{out.policy + means, 1},
                            {out.log_std + (out.shared_log_std ? 0 : first_log_std), 1},
                            {out.d_log_std + first_log_std, 1},
                            parts.dims},
          math::Strided<const T>{batch.actions + first_entry + parts.segments, 1},
          math::Strided<T>{out.d_policy + means, 1});
  };
  T log_prob = 0, entropy = 0;
  each_segment([&](const auto& policy, T action, bool legal) {
    log_prob += legal ? policy.log_prob(action) : T(NAN);
    entropy += policy.entropy();
  });
  with_gaussian([&](const auto& policy, auto action, auto d_mean) {
    policy.invert();
    log_prob += policy.log_prob(action, d_mean);
    entropy += policy.entropy();
  });
  const T d_log_prob = surrogate(log_prob, entropy);
  each_segment(
      [&](const auto& policy, T action, bool) { policy.backward(action, d_log_prob, d_entropy); });
  with_gaussian([&](const auto& policy, auto action, auto d_mean) {
    policy.backward(action, d_log_prob, d_entropy, d_mean, policy.inverse_std);
  });
}

template <class T>
__device__ void clear_row(T* table, Index row, Index size) {
  for (Index i = 0; table && i < size; ++i) table[row * size + i] = 0;
}

template <class T>
FASTRL_KERNEL(kBlock)
ppo_rows(const PpoBatch<T> batch, const __grid_constant__ Segments segments,
         const PpoOutputs<T> out, const Index rows, Scratch* const scratch) {
  const PpoScale scale = scale_of(batch, rows, scratch);
  const math::Standardizer<T> standardized(scale.advantages);
  Stats sums{};
  for (Index row = first_index(); row < rows; row += grid_size()) {
    const T weight = T((batch.weights ? batch.weights[row] : 1) * scale.inverse_weight);
    if (weight == 0) {  // Such a row may hold anything.
      clear_row(out.d_policy, row, batch.parts.outputs());
      clear_row(out.d_log_std, row, batch.parts.dims);
      clear_row(out.d_values, row, batch.value_size);
      continue;
    }
    const auto surrogate = [&](T log_prob, T entropy) {
      const auto term =
          math::clipped_surrogate(log_prob - batch.old_log_probs[row],
                                  standardized(batch.advantages[row]), T(batch.clip_range));
      sums.policy_loss += weight * term.loss;
      sums.entropy += weight * entropy;
      sums.approx_kl += weight * term.approx_kl;
      sums.clip_fraction += weight * term.clipped;
      return weight * term.d_log_prob;
    };
    const T d_entropy = -T(batch.ent_coef) * weight;
    if (batch.advantages) policy_row(batch, segments, out, row, d_entropy, surrogate);
    const T share = weight / T(batch.value_size);
    for (Index i = 0; batch.returns && i < batch.value_size; ++i) {
      const Index at = row * batch.value_size + i;
      const T value = out.values[at], target = batch.returns[at];
      const auto error = batch.old_values
                             ? math::clipped_squared_error(value, target, batch.old_values[at],
                                                           T(batch.clip_range_vf))
                             : math::squared_error(value, target);
      sums.value_loss += share * error.loss;
      out.d_values[at] = T(batch.vf_coef) * share * error.d_value;
    }
  }
  sums = merged_over_block(sums, AddStats{});
  if (threadIdx.x == 0) scratch->stats[blockIdx.x] = sums;
}

template <class T>
FASTRL_KERNEL(kBlock)
add_stats(const Scratch* const scratch, const Index parts, const double vf_coef,
          const double ent_coef, T* const loss, T* const stats) {
  const Stats own = threadIdx.x < parts ? scratch->stats[threadIdx.x] : Stats{};
  const Stats all = merged_over_block(own, AddStats{});
  if (threadIdx.x != 0) return;
  *loss = T(all.policy_loss + vf_coef * all.value_loss - ent_coef * all.entropy);
  stats[0] = T(all.policy_loss);
  stats[1] = T(all.value_loss);
  stats[2] = T(all.entropy);
  stats[3] = T(all.approx_kl);
  stats[4] = T(all.clip_fraction);
}

}  // namespace

template <class T>
void ppo_loss(const PpoBatch<T>& batch, const Segments& segments, const PpoOutputs<T>& outputs,
              Index rows, T* loss, T* stats, double* memory, Stream stream) {
  const Index parts = least(blocks_for(rows), kMostParts);
  Scratch* scratch = reinterpret_cast<Scratch*>(memory);
  if (is_measured(batch)) {
    launch("measure_advantages", measure_advantages<T>, parts, kBlock, stream, batch, rows,
           scratch);
  }
  launch("ppo_rows", ppo_rows<T>, parts, kBlock, stream, batch, segments, outputs, rows, scratch);
  launch("add_stats", add_stats<T>, 1, kBlock, stream, scratch, parts, batch.vf_coef,
         batch.ent_coef, loss, stats);
}

template void ppo_loss(const PpoBatch<float>&, const Segments&, const PpoOutputs<float>&, Index,
                       float*, float*, double*, Stream);
template void ppo_loss(const PpoBatch<double>&, const Segments&, const PpoOutputs<double>&, Index,
                       double*, double*, double*, Stream);

}  // namespace fastrl::cuda
