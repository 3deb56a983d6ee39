// Collects a whole rollout of a native network in native environments. It calls the same routines
// as the Python rollout loop, and each treats the environments independently, so the rollout is
// identical. Each thread takes some environments through many steps without waiting for the others.
#pragma once

#include <functional>
#include <optional>

#include "envs/batch.h"
#include "nn/network.h"
#include "ops/distributions/exploration.h"
#include "ops/distributions/sampling.h"
#include "ops/distributions/sde_noise.h"
#include "rollout/policy_inputs.h"
#include "rollout/recorder.h"

namespace fastrl {

// A network, and where its outputs for one step go.
struct StepForward {
  const Network& network;
  Outputs outputs;
  std::vector<float> transposed_weights = {};  // `collect` fills this if it pays.
};

struct Actor {
  // The first gives the policy's outputs. A separate recurrent critic follows, for its hidden
  // state.
  std::vector<StepForward> forwards;
  const PolicyInputs* inputs;  // If this is null, the networks read the steps as they are.
  ActionParts parts;
  SampledActions fields;  // For all steps.
  Noise noise;
  std::uint64_t first_noise_step;
  // If one of these is set, it chooses the actions.
  const Exploration* exploration;
  std::optional<EpsilonGreedy> epsilon_greedy;
  SdeNoise* sde_noise;  // Null without gSDE.
};

struct CollectionFault {
  Index step;
  NotFinite in_env;  // If this names no environment, the policy's outputs were not finite.
};

struct Collection {
  std::vector<FinishedEpisode> finished;  // Sorted by row.
  std::optional<CollectionFault> fault;
  bool interrupted = false;
};

// The calling thread asks `interrupted` every few hundredths of a second.
Collection collect(Actor actor, envs::Batch& batch, Recorder& recorder, int threads,
                   const std::function<bool()>& interrupted);

}  // namespace fastrl
