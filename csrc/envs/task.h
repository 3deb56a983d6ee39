// What an environment's header builds on. docs/native-environments.md walks through one.
#pragma once

#include <array>

#include "envs/kind.h"
#include "envs/libm.h"

namespace fastrl::envs {

constexpr double kPi = 3.14159265358979323846;

// One instance of an environment, during one call.
template <class State>
struct Copy {
  State* state;
  Pcg64* random;
  const float* action;  // Always within the action space. A discrete action is a whole number.
  double reward;
  bool terminated;
};

// The base class of environments, with default constants. An environment redeclares those that
// differ.
struct Task {
  static constexpr int kClasses = 0;  // Zero for continuous actions.
  static constexpr int kActionSize = 1;
  // Zero for no limit, or to use the one that Gymnasium registers.
  static constexpr Index kMaxEpisodeSteps = 0;

  struct Parameters {};
  static constexpr std::array<Parameter, 0> kParameters{};
};

template <class V>
struct Outcome {
  V reward;
  decltype(V{} < V{}) terminated;
};

// The `terminated` of an episode that only a time limit ends.
template <class V>
FASTRL_INLINE auto never() {
  return V{} < V{};
}

// Draws a random number for each lane, from that instance's own generator.
template <class V>
struct LaneRandom {
  Pcg64* generators[math::kWidth<V>];
  int count;

  FASTRL_INLINE V uniform(double low, double high) {
    V draws = math::constant<V>(low);
    for (int lane = 0; lane < count; ++lane) {
      math::set_lane(draws, lane, generators[lane]->uniform(low, high));
    }
    return draws;
  }
};

// The base class of an environment whose state is a few doubles and whose step has no branches. The
// environment defines `reset` for one instance and `step` over a `V`. This class runs them on up to
// `Most` instances, in vectors of `Bytes`.
template <class Env, template <class> class Fields>
struct Lanewise : Task {
  using State = Fields<double>;

  template <int Bytes, int Most, class Values>
  static FASTRL_INLINE void reset_copies(const Values& p, Copy<State>* copies, int count) {
    for (int i = 0; i < count; ++i) *copies[i].state = Env::reset(p, *copies[i].random);
  }

  template <int Bytes, int Most, class Values>
  static FASTRL_INLINE void step_copies(const Values& p, Copy<State>* copies, int count) {
    using V = math::Lanes<double, Bytes>;
    constexpr int width = math::kWidth<V>;
    // Three passes, since a vector that is read straight after its lanes were written stalls.
    Fields<V> states[ceil_div(Most, width)];
    double actions[ceil_div(Most, width)][Env::kActionSize][width];
    for (int i = 0; i < round_up(count, width); ++i) {
      const Copy<State>& copy = copies[i < count ? i : 0];
      math::put_lane(states[i / width], i % width, *copy.state);
      for (int j = 0; j < Env::kActionSize; ++j) actions[i / width][j][i % width] = copy.action[j];
    }
    for (int first = 0; first < count; first += width) {
      LaneRandom<V> random{{}, int(least(count - first, width))};
      for (int lane = 0; lane < random.count; ++lane) {
        random.generators[lane] = copies[first + lane].random;
      }
      V action[Env::kActionSize];
      memcpy(action, actions[first / width], sizeof(action));
      const Outcome<V> outcome = Env::step(p, states[first / width], action, random);
      for (int lane = 0; lane < random.count; ++lane) {
        copies[first + lane].reward = math::lane_of(outcome.reward, lane);
        copies[first + lane].terminated = math::lane_of(outcome.terminated, lane);
      }
    }
    for (int i = 0; i < count; ++i) math::take_lane(states[i / width], i % width, *copies[i].state);
  }
};

// Rounds to float32's 24 bits, where NumPy would have computed in it. Not by a cast there and back,
// which GCC 12's vectoriser deletes.
template <class V>
FASTRL_INLINE V narrow(V x) {
  constexpr std::uint64_t dropped = (1 << 29) - 1;
  math::Lanes<std::uint64_t, std::is_arithmetic_v<V> ? 0 : sizeof(V)> bits;
  memcpy(&bits, &x, sizeof(x));
  bits = (bits + dropped / 2 + (bits >> 29 & 1)) & ~dropped;
  memcpy(&x, &bits, sizeof(x));
  return x;
}

template <class... Values>
FASTRL_INLINE void write(float* observation, Values... values) {
  ((*observation++ = float(values)), ...);
}

template <class... Limits>
inline void symmetric(Interval* bounds, Limits... limits) {
  ((*bounds++ = {-double(limits), double(limits)}), ...);
}

}  // namespace fastrl::envs
