// Turns the environments' encoded steps into a policy's input vectors. It stacks frames, takes
// their differences, packs images as bytes, and carries the RNN hidden states from one step to the
// next. fastrl/_envs/spaces/input_layout.py describes an input vector.
#pragma once

#include <vector>

#include "envs/buffers.h"

namespace fastrl {

struct InputLayout {
  Index frames, differences;
  Index frame_size, frame_pixels;  // A frame begins an encoded step, and pixels begin a frame.

  // Columns that go from an encoded step to an input vector as they are.
  struct Copy {
    Index from, to, size;
  };
  std::vector<Copy> copies;

  // `next` has a row for each environment: the hidden state after its current input vector.
  struct HiddenState {
    Index to, size;
    const float* next;
  };
  std::vector<HiddenState> hidden_states;

  Index depth() const { return frames + differences; }
  Index parts() const { return frames * (1 + differences); }
  Index packed_words() const { return ceil_div(parts() * frame_pixels, Index(sizeof(float))); }
  Index features_end() const { return packed_words() + parts() * (frame_size - frame_pixels); }
};

// Calls on different environments may run at the same time.
class PolicyInputs {
 public:
  // `stacks` is [envs, depth, frame_size], with the oldest frame first. `inputs` shares its rewards
  // and its flags with `steps`.
  PolicyInputs(const EnvBuffers& steps, const EnvBuffers& inputs, InputLayout layout, float* stacks)
      : steps_(steps), inputs_(inputs), layout_(std::move(layout)), stacks_(stacks) {}

  const EnvBuffers& steps() const { return steps_; }
  const EnvBuffers& inputs() const { return inputs_; }
  const InputLayout& layout() const { return layout_; }

  // After a reset: every frame is the first observation, and the hidden states are zero.
  void start(Rows envs) const;
  // After loading the stacks and the next hidden states.
  void resume(Rows envs) const;
  // After a step. An episode that has ended also gets the input vector of its final observation.
  void advance(Rows envs) const;

 private:
  float* stack_of(Index env) const { return stacks_ + env * layout_.depth() * layout_.frame_size; }
  void start_episode(Index env) const;
  void push(Index env, const float* step) const;
  void write(Index env, const float* step, bool has_history, float* vectors) const;
  void write_frames(const float* stack, float* vector) const;

  const EnvBuffers &steps_, &inputs_;
  InputLayout layout_;
  float* stacks_;
};

}  // namespace fastrl
