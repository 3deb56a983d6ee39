#include "rollout/policy_inputs.h"

#include <algorithm>

namespace fastrl {
namespace {

void pack_pixels(const float* pixels, Index count, std::uint8_t* bytes) {
  const auto as_byte = [](float pixel) {
    return std::uint8_t(pixel >= 0 && pixel <= 255 ? pixel : 0);
  };
  int differs = 0;
  for (Index i = 0; i < count; ++i) {
    bytes[i] = as_byte(pixels[i]);
    differs |= bytes[i] != pixels[i];
  }
  for (Index i = 0; differs && i < count; ++i) {
    require(bytes[i] == pixels[i], "an image holds ", pixels[i], ", which is not a uint8");
  }
}

}  // namespace

void PolicyInputs::start(Rows envs) const {
  for (Index env = envs.first; env < envs.first + envs.count; ++env) start_episode(env);
}

void PolicyInputs::resume(Rows envs) const {
  for (Index env = envs.first; env < envs.first + envs.count; ++env) {
    write(env, steps_.observations + env * steps_.observation_size, true, inputs_.observations);
  }
}

void PolicyInputs::advance(Rows envs) const {
  for (Index env = envs.first; env < envs.first + envs.count; ++env) {
    const bool ended = steps_.terminated[env] || steps_.truncated[env];
    const float* step =
        (ended ? steps_.final_observations : steps_.observations) + env * steps_.observation_size;
    if (ended || steps_.valid[env]) {
      push(env, step);
      write(env, step, true, ended ? inputs_.final_observations : inputs_.observations);
    }
    if (ended || !steps_.valid[env]) start_episode(env);
  }
}

void PolicyInputs::start_episode(Index env) const {
  const float* step = steps_.observations + env * steps_.observation_size;
  for (Index frame = 0; frame < layout_.depth(); ++frame) {
    std::copy_n(step, layout_.frame_size, stack_of(env) + frame * layout_.frame_size);
  }
  write(env, step, false, inputs_.observations);
}

void PolicyInputs::push(Index env, const float* step) const {
  float* const stack = stack_of(env);
  const Index size = layout_.frame_size;
  std::copy_n(step, size, std::copy_n(stack + size, (layout_.depth() - 1) * size, stack));
}

void PolicyInputs::write(Index env, const float* step, bool has_history, float* vectors) const {
  float* const vector = vectors + env * inputs_.observation_size;
  write_frames(stack_of(env), vector);
  std::fill(vector + layout_.features_end(), vector + inputs_.observation_size, 0.0f);
  for (const auto& [from, to, size] : layout_.copies) std::copy_n(step + from, size, vector + to);
  if (!has_history) return;
  for (const auto& [to, size, next] : layout_.hidden_states) {
    std::copy_n(next + env * size, size, vector + to);
  }
}

// The pixels of all frames come first. Then each frame has its numbers, and their differences.
void PolicyInputs::write_frames(const float* stack, float* vector) const {
  const Index size = layout_.frame_size, pixels = layout_.frame_pixels, count = size - pixels;
  if (!pixels && !layout_.differences) {
    std::copy_n(stack, layout_.frames * size, vector);
    return;
  }
  float* target = vector + layout_.packed_words();
  for (Index frame = 0; frame < layout_.frames; ++frame) {
    const float* newest = stack + (layout_.differences + frame) * size;
    pack_pixels(newest, pixels, reinterpret_cast<std::uint8_t*>(vector) + frame * pixels);
    const float* x = newest + pixels;
    target = std::copy_n(x, count, target);
    for (Index i = 0; layout_.differences >= 1 && i < count; ++i) *target++ = x[i] - x[i - size];
    for (Index i = 0; layout_.differences == 2 && i < count; ++i) {
      *target++ = (x[i] - x[i - size]) - (x[i - size] - x[i - 2 * size]);
    }
  }
}

}  // namespace fastrl
