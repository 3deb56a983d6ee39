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

}  // namespace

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

template <class T>
PpoResult ppo_result(const PpoBatch<T>& batch, Rows rows, const std::vector<PpoSums>& parts) {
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
  return {sums.policy_loss + batch.vf_coef * sums.value_loss - batch.ent_coef * sums.entropy, sums};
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
  return ppo_result(batch, all, parts);
}

template PpoScale ppo_scale(const PpoBatch<float>&, Rows);
template PpoResult ppo_result(const PpoBatch<float>&, Rows, const std::vector<PpoSums>&);
template PpoResult ppo_loss(const PpoBatch<float>&, const PpoOutputs<float>&, Index, int);
template PpoResult ppo_loss(const PpoBatch<double>&, const PpoOutputs<double>&, Index, int);

}  // namespace fastrl
