// Checks the arguments of PPO's loss. The CPU and CUDA bindings share this code.
#pragma once

#include <array>
#include <cmath>
#include <variant>

#include "bindings/action_parts.h"
#include "ops/ppo_loss/ppo_loss_math.h"

namespace fastrl {

inline Shape values_shape(Index rows, Index value_size) {
  return value_size == 1 ? Shape{rows} : Shape{rows, value_size};
}

// The rollout data that PPO's loss reads, checked once and then used for any number of minibatches.
struct BoundPpoBatch {
  Arguments tensors;
  Index rows = 0;
  BoundParts parts;
  std::variant<PpoBatch<float>, PpoBatch<double>> batch;
};

// Without `actions` the loss has no policy part, and without `returns` no value part. An
// `action_size` of 0 is no policy at all.
inline BoundPpoBatch bind_batch(Index action_size, bool gaussian, py::handle actions,
                                py::handle old_log_probs, py::handle advantages, py::handle returns,
                                py::handle old_values, py::handle action_masks, py::handle weights,
                                double clip_range, std::optional<double> clip_range_vf,
                                double vf_coef, double ent_coef, bool normalize_advantage,
                                const SegmentSizes& segments, Index value_size) {
  require(clip_range >= 0 && clip_range_vf.value_or(0) >= 0, "clip ranges must not be negative");
  require(!std::isnan(vf_coef) && !std::isnan(ent_coef), "vf_coef and ent_coef must not be NaN");
  const bool has_policy = !actions.is_none();
  const Tensor leading = has_policy ? Tensor(advantages, "advantages") : Tensor(returns, "returns");
  BoundPpoBatch bound;
  require(value_size >= 1, "value_size must be at least 1, not ", value_size);
  if (has_policy || action_size) bound.parts = {action_size, gaussian, segments};
  bound.rows = leading.length(0, has_policy || value_size == 1 ? 1 : 2);
  require(bound.rows > 0, "the batch has no rows");
  with_float_type(leading, [&](auto zero) {
    using T = decltype(zero);
    Arguments& args = bound.tensors;
    const Shape column{bound.rows}, values = values_shape(bound.rows, value_size);
    PpoBatch<T> batch{bound.parts, value_size};
    if (has_policy) {
      if (bound.parts.is_one_class()) {
        batch.classes = args.read<Index>(actions, "actions", column);
        batch.action_masks =
            args.read_optional<Flag>(action_masks, "action_masks", {bound.rows, action_size});
      } else {
        require(action_masks.is_none(), "action_masks apply to discrete actions only");
        batch.actions = args.read<T>(actions, "actions", {bound.rows, bound.parts.entries()});
      }
      batch.old_log_probs = args.read<T>(old_log_probs, "old_log_probs", column);
      batch.advantages = args.read<T>(advantages, "advantages", column);
    }
    batch.returns = args.read_optional<T>(returns, "returns", values);
    const T* old = args.read_optional<T>(old_values, "old_values", values);
    require(old || !clip_range_vf, "clip_range_vf needs old_values");
    batch.old_values = clip_range_vf ? old : nullptr;
    batch.weights = args.read_optional<T>(weights, "weights", column);
    batch.clip_range = clip_range;
    batch.clip_range_vf = clip_range_vf.value_or(0);
    batch.vf_coef = vf_coef;
    batch.ent_coef = ent_coef;
    batch.normalize_advantage = normalize_advantage;
    bound.batch = batch;
  });
  return bound;
}

// `outputs` and `gradients` each hold three tensors: policy, log_std and values. With `per_row`,
// log_std's gradient has a row for each sample, even if the samples share one log_std.
template <class T>
PpoOutputs<T> hold_outputs(Arguments& args, const PpoBatch<T>& batch, Index rows,
                           const std::array<py::handle, 3>& outputs,
                           const std::array<py::handle, 3>& gradients, bool per_row) {
  PpoOutputs<T> out;
  const ActionParts& parts = batch.parts;
  const Shape values = values_shape(rows, batch.value_size), table{rows, parts.outputs()};
  if (batch.advantages) {
    out.policy = args.read<T>(outputs[0], parts.dims ? "mean" : "logits", table);
    out.d_policy = args.write<T>(gradients[0], "the policy's gradient", table);
  }
  if (batch.advantages && parts.dims) {
    const Tensor& log_std = args.hold(Tensor(outputs[1], "log_std"), false);
    out.shared_log_std = log_std.shape().size() == 1;
    const Shape each{rows, parts.dims}, shape = out.shared_log_std ? Shape{parts.dims} : each;
    out.log_std = log_std.data<T>(shape);
    out.d_log_std = args.write<T>(gradients[1], "log_std's gradient", per_row ? each : shape);
  }
  if (batch.returns) {
    out.values = args.read<T>(outputs[2], "values", values);
    out.d_values = args.write<T>(gradients[2], "the values' gradient", values);
  }
  return out;
}

}  // namespace fastrl
