// The arguments of PPO's loss, checked alike for the CPU and for CUDA.
#pragma once

#include <array>
#include <cmath>
#include <variant>

#include "bindings/bindings.h"
#include "math/ppo.h"

namespace fastrl {

// The recorded side of PPO's loss, checked once and then used for any number of minibatches.
struct BoundPpoBatch {
  Arguments tensors;
  Index rows = 0, segments = 0;
  std::variant<PpoBatch<float>, PpoBatch<double>> batch;
};

// Without `actions` the loss has no policy part, and without `returns` no value part. If
// `Segmented`, classes may be a table, with a column for each part of an action.
template <bool Segmented>
BoundPpoBatch bind_batch(Index action_size, bool gaussian, py::handle actions,
                         py::handle old_log_probs, py::handle advantages, py::handle returns,
                         py::handle old_values, py::handle action_masks, py::handle weights,
                         double clip_range, std::optional<double> clip_range_vf, double vf_coef,
                         double ent_coef, bool normalize_advantage) {
  require(clip_range >= 0 && clip_range_vf.value_or(0) >= 0, "clip ranges must not be negative");
  require(!std::isnan(vf_coef) && !std::isnan(ent_coef), "vf_coef and ent_coef must not be NaN");
  const bool has_policy = !actions.is_none();
  const Tensor leading = has_policy ? Tensor(advantages, "advantages") : Tensor(returns, "returns");
  BoundPpoBatch bound;
  bound.rows = leading.length(0, 1);
  require(bound.rows > 0, "the batch has no rows");
  with_float_type(leading, [&](auto zero) {
    using T = decltype(zero);
    Arguments& args = bound.tensors;
    const Shape column{bound.rows}, table{bound.rows, action_size};
    PpoBatch<T> batch;
    if (has_policy) {
      batch.action_size = checked_action_size(action_size);
      if (gaussian) {
        require(action_masks.is_none(), "action_masks apply to discrete actions only");
        batch.actions = args.read<T>(actions, "actions", table);
      } else {
        const Shape shape = Segmented ? Tensor(actions, "actions").shape() : Shape{};
        if (shape.size() == 2) bound.segments = shape[1];
        batch.classes = args.read<Index>(
            actions, "actions", bound.segments ? Shape{bound.rows, bound.segments} : column);
        batch.action_masks = args.read_optional<Flag>(action_masks, "action_masks", table);
      }
      batch.old_log_probs = args.read<T>(old_log_probs, "old_log_probs", column);
      batch.advantages = args.read<T>(advantages, "advantages", column);
    }
    batch.returns = args.read_optional<T>(returns, "returns", column);
    const T* old = args.read_optional<T>(old_values, "old_values", column);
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

// Each array has the policy's tensor, log_std's and the values'. `per_row` asks for a row of
// log_std's gradient for each row, even if they share one log_std.
template <class T>
PpoOutputs<T> hold_outputs(Arguments& args, const PpoBatch<T>& batch, Index rows,
                           const std::array<py::handle, 3>& outputs,
                           const std::array<py::handle, 3>& gradients, bool per_row) {
  PpoOutputs<T> out;
  const Shape column{rows}, table{rows, batch.action_size};
  if (batch.advantages) {
    out.policy = args.read<T>(outputs[0], batch.actions ? "mean" : "logits", table);
    out.d_policy = args.write<T>(gradients[0], "the policy's gradient", table);
  }
  if (batch.actions) {
    const Tensor& log_std = args.hold(Tensor(outputs[1], "log_std"), false);
    out.shared_log_std = log_std.shape().size() == 1;
    const Shape shape = out.shared_log_std ? Shape{batch.action_size} : table;
    out.log_std = log_std.data<T>(shape);
    out.d_log_std = args.write<T>(gradients[1], "log_std's gradient", per_row ? table : shape);
  }
  if (batch.returns) {
    out.values = args.read<T>(outputs[2], "values", column);
    out.d_values = args.write<T>(gradients[2], "the values' gradient", column);
  }
  return out;
}

}  // namespace fastrl
