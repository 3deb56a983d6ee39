#include "ops/ppo_loss/ppo_loss.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/aligned_buffer.h"
#include "core/threads.h"

namespace fastrl {
namespace {

constexpr Index kRowsPerTask = 32 * kTileRows;

template <class T>
[[noreturn]] void explain_illegal_action(const PpoBatch<T>& batch, Rows rows) {
  const Index size = batch.parts.logits;
  for (Index r = 0; r < rows.count; ++r) {
    const Index row = rows[r], action = batch.classes[row];
    if (batch.weights && batch.weights[row] == 0) continue;
    require(action >= 0 && action < size, "actions[", row, "] is ", action, ", outside 0 to ",
            size - 1);
    if (!batch.action_masks) continue;
    const Flag* mask = batch.action_masks + row * size;
    require(std::any_of(mask, mask + size, [](Flag legal) { return legal; }), "action_masks[", row,
            "] allows no action");
    require(mask[action], "actions[", row, "] is ", action, ", which action_masks forbids");
  }
  fail("actions changed while the loss was being computed");
}

template <class T>
PpoScale ppo_scale(const PpoBatch<T>& batch, Rows rows) {
  double total = rows.count;
  Index first_counted = 0;
  if (batch.weights) {
    total = 0;
    for (Index r = 0; r < rows.count; ++r) {
      const T weight = batch.weights[rows[r]];
      require(weight >= 0 && std::isfinite(weight), "weights[", rows[r], "] is ", weight,
              "; weights must be finite and not negative");
      if (total == 0) first_counted = r;
      total += weight;
    }
  }
  PpoScale scale;
  if (total == 0) return scale;
  scale.inverse_weight = 1 / total;
  if (!batch.advantages || !batch.normalize_advantage) return scale;

  // Measured from one of the values, the sums lose nothing to a large common offset.
  const double origin = batch.advantages[rows[first_counted]];
  const WeightedSums sums =
      typed_kernels<T>().weighted_sums(batch.advantages, batch.weights, rows, origin);
  scale.advantages = math::standardization(sums, origin);
  return scale;
}

// Adds the parts in order, so that the sums do not depend on the threads.
template <class T>
PpoSums add_parts(const PpoBatch<T>& batch, Rows rows, const std::vector<PpoSums>& parts) {
  PpoSums sums;
  for (const PpoSums& part : parts) {
    if (part.illegal_action) explain_illegal_action(batch, rows);
    sums.policy_loss += part.policy_loss;
    sums.value_loss += part.value_loss;
    sums.entropy += part.entropy;
    sums.approx_kl += part.approx_kl;
    sums.clip_fraction += part.clip_fraction;
    sums.kl += part.kl;
    sums.bounds += part.bounds;
  }
  return sums;
}

template <class T>
PpoResult ppo_result(const PpoBatch<T>& batch, const PpoSums& s) {
  const double loss = s.policy_loss + batch.vf_coef * s.value_loss - batch.ent_coef * s.entropy;
  return {loss, s.policy_loss, s.value_loss, s.entropy, s.approx_kl, s.clip_fraction};
}

// The kernel reads and writes each tensor in short bursts, which the processor's own prefetching
// follows poorly.
template <class T>
void prefetch_tile(const PpoBatch<T>& batch, const PpoOutputs<T>& out, Rows rows) {
  const auto fetch = [&](const T* table, Index width) {
    constexpr Index kLine = 64 / sizeof(T);
    for (Index at = 0; table && at < rows.count * width; at += kLine) {
      __builtin_prefetch(table + rows.first * width + at);
    }
  };
  fetch(out.policy, batch.parts.outputs());
  fetch(batch.actions, batch.parts.entries());
  fetch(out.d_policy, batch.parts.outputs());
  for (const T* column : {batch.old_log_probs, batch.advantages}) fetch(column, 1);
  for (const T* values : {out.values, batch.returns, static_cast<const T*>(out.d_values)})
    fetch(values, batch.value_size);
}

}  // namespace

unsigned PpoLoss::heads() const {
  const bool has_policy = batch_.advantages || penalties_.any();
  return heads_of(PerHead<bool>{has_policy, has_policy && batch_.parts.dims, bool(batch_.returns)});
}

void PpoLoss::begin(Rows rows, Index parts) {
  scale_ = ppo_scale(batch_, rows);
  parts_.assign(2 * parts, {});
}

void PpoLoss::add_tile(const LossTile& tile) {
  const PpoTiles<float> tiles{tile.outputs[kPolicyHead],
                              tile.outputs[kLogStdHead],
                              tile.outputs[kValueHead],
                              tile.d_outputs[kPolicyHead],
                              tile.d_outputs[kLogStdHead],
                              tile.d_outputs[kValueHead],
                              tile.scratch,
                              tile.shared_log_std};
  const bool has_policy = tile.heads & 1u << kPolicyHead;
  PpoBatch<float> terms = batch_;
  if (!has_policy) terms.advantages = nullptr;
  if (!(tile.heads & 1u << kValueHead)) terms.returns = nullptr;
  PpoSums& sums = parts_[2 * tile.part + !has_policy];
  if (has_policy && penalties_.any()) {
    tile.simd.penalized_ppo_tile(terms, penalties_, scale_, tile.rows, tiles, sums);
  } else {
    tile.simd.f32.ppo_tile(terms, scale_, tile.rows, tiles, sums);
  }
}

std::vector<double> PpoLoss::finish(Rows rows) {
  const PpoSums sums = add_parts(batch_, rows, parts_);
  const PpoResult plain = ppo_result(batch_, sums);
  std::vector<double> results(plain.begin(), plain.end());
  results[0] += penalties_.kl_coef * sums.kl + penalties_.bounds_coef * sums.bounds;
  if (penalties_.reference_policy) results.push_back(sums.kl);
  if (penalties_.bounds_centre) results.push_back(sums.bounds);
  return results;
}

template <class T>
PpoResult ppo_loss(const PpoBatch<T>& batch, const PpoOutputs<T>& out, Index count, int threads) {
  const TypedKernels<T>& simd = typed_kernels<T>();
  const Rows all{nullptr, 0, count};
  const PpoScale scale = ppo_scale(batch, all);
  const Index size = batch.parts.outputs(), dims = batch.parts.dims, values = batch.value_size;
  const Index tasks = ceil_div(count, kRowsPerTask);
  std::vector<PpoSums> parts(tasks);
  std::vector<double> d_shared(out.shared_log_std ? tasks * dims : 0);

  parallel_for(tasks, threads, [&](Index task) {
    thread_local AlignedBuffer<T> memory;
    T* next = memory.reserve((4 * size + 2 * dims + 2 * values) * kTileStride);
    const auto tile = [&](Index width) { return std::exchange(next, next + width * kTileStride); };
    const PpoTiles<T> tiles{tile(size), tile(dims),   tile(values),   tile(size),
                            tile(dims), tile(values), tile(2 * size), out.shared_log_std};

    const Rows share = all.slice(task * kRowsPerTask, kRowsPerTask);
    if (out.shared_log_std) {
      simd.rows_to_tile(out.log_std, 0, dims, {nullptr, 0, kTileRows}, tiles.log_std);
    }
    const bool row_log_std = out.log_std && !out.shared_log_std;
    PpoSums sums;
    for (Index start = 0; start < share.count; start += kTileRows) {
      const Rows rows = share.slice(start, kTileRows);
      const auto put = [&](const T* source, Index width, T* table) {
        simd.tile_to_rows(source, width, rows.count, table + rows.first * width, width);
      };
      prefetch_tile(batch, out, all.slice(rows.first + kTileRows, kTileRows));
      if (out.policy) simd.rows_to_tile(out.policy, size, size, rows, tiles.policy);
      if (row_log_std) simd.rows_to_tile(out.log_std, dims, dims, rows, tiles.log_std);
      if (out.values) simd.rows_to_tile(out.values, values, values, rows, tiles.value);
      simd.ppo_tile(batch, scale, rows, tiles, sums);
      if (out.policy) put(tiles.d_policy, size, out.d_policy);
      if (row_log_std) put(tiles.d_log_std, dims, out.d_log_std);
      if (out.values) put(tiles.d_value, values, out.d_values);
      if (out.shared_log_std) {
        simd.sum_tile(tiles.d_log_std, dims, rows.count, &d_shared[task * dims]);
      }
    }
    parts[task] = sums;
  });

  for (Index i = 0; out.shared_log_std && i < dims; ++i) {
    double total = 0;
    for (Index task = 0; task < tasks; ++task) total += d_shared[task * dims + i];
    out.d_log_std[i] = T(total);
  }
  return ppo_result(batch, add_parts(batch, all, parts));
}

template PpoResult ppo_loss(const PpoBatch<float>&, const PpoOutputs<float>&, Index, int);
template PpoResult ppo_loss(const PpoBatch<double>&, const PpoOutputs<double>&, Index, int);

}  // namespace fastrl
