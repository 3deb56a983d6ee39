#include "rollout/collector.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iterator>
#include <thread>

#include "core/threads.h"

namespace fastrl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPollInterval{50};
// Reading the clock takes as long as the step of a small environment does.
constexpr Index kStepsPerLook = 4;
// The threads join after this many steps, so that a calling thread that has run out of tasks still
// gets to poll for an interrupt.
constexpr Index kStepsPerChunk = 128;
// With fewer environments, a step is bound by latency and gets no faster.
constexpr Index kFewestEnvsPerTask = 16;
// Transposing the weights takes about as long as it saves in half this many steps.
constexpr Index kFewestStepsToTranspose = 32;

// Splits the environments into equal tasks of at most one tile: as few as possible, but a multiple
// of the number of threads.
Index envs_per_task(Index envs, int threads) {
  const Index tasks = round_up(ceil_div(envs, envs::kMostCopies), threads);
  return round_up(ceil_div(envs, tasks), kFewestEnvsPerTask);
}

std::optional<CollectionFault> collect_step(const Actor& actor, envs::Batch& batch,
                                            Recorder& recorder, Index step, Rows envs,
                                            std::vector<FinishedEpisode>& finished) {
  const EnvBuffers& buffers = recorder.buffers();
  const PerHead<float*>& heads = actor.forwards[0].outputs.heads;
  PolicyOutputs outputs{actor.parts, heads[kPolicyHead], heads[kLogStdHead]};
  const SampledActions sampled = actor.fields.from_row(step * buffers.envs, actor.parts);
  for (const StepForward& forward : actor.forwards) {
    const float* transposed =
        forward.transposed_weights.empty() ? nullptr : forward.transposed_weights.data();
    forward.network.forward(buffers.observations, envs, forward.outputs, 1, transposed);
  }
  const Exploration* exploration = actor.exploration;
  const std::uint64_t noise_step = actor.first_noise_step + step;
  if (actor.sde_noise) {
    outputs =
        actor.sde_noise->with_normals(outputs, envs, actor.noise.first_stream, step, noise_step);
  }
  bool finite;
  if (exploration) {
    finite = explore(*exploration, outputs, envs, actor.noise, noise_step, sampled.actions);
  } else if (actor.epsilon_greedy) {
    finite =
        explore(*actor.epsilon_greedy, outputs, envs, actor.noise, noise_step, sampled.classes);
  } else {
    finite = sample_actions(outputs, envs, actor.noise, noise_step, sampled, 1);
  }
  if (!finite) return CollectionFault{step, {}};
  if (sampled.classes) {
    batch.take_classes(sampled.classes, envs);
  } else {
    batch.clip_actions(exploration ? exploration->scaled : sampled.actions, envs);
  }
  batch.step(envs, envs::Autoreset::kSameStep);
  if (actor.inputs) actor.inputs->advance(envs);
  if (const NotFinite found = find_not_finite(buffers, envs); found.env >= 0) {
    return CollectionFault{step, found};
  }
  recorder.record_outcome(step, envs, finished);
  return std::nullopt;
}

}  // namespace

Collection collect(Actor actor, envs::Batch& batch, Recorder& recorder, int threads,
                   const std::function<bool()>& interrupted) {
  const Rows all{nullptr, 0, batch.buffers().envs};
  const Index share = envs_per_task(all.count, threads), tasks = ceil_div(all.count, share);
  if (all.count <= kMaxLanes / 2 && recorder.steps() >= kFewestStepsToTranspose) {
    for (StepForward& forward : actor.forwards) {
      forward.transposed_weights = forward.network.transposed_weights(forward.outputs);
    }
  }
  std::vector<Collection> parts(tasks);
  Collection whole;
  std::atomic<bool> stopped{false};
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point next_poll = Clock::now() + kPollInterval;
  const auto poll = [&] {
    if (stopped || std::this_thread::get_id() != caller || Clock::now() < next_poll) return;
    stopped = interrupted();
    next_poll = Clock::now() + kPollInterval;
  };

  recorder.record_observations(0, all);
  for (Index first = 0; first < recorder.steps() && !stopped && !whole.fault;
       first += kStepsPerChunk) {
    const Index last = least(first + kStepsPerChunk, recorder.steps());
    parallel_for(tasks, threads, [&](Index task) {
      const Rows envs = all.slice(task * share, share);
      Collection& part = parts[task];
      for (Index step = first; step < last && !stopped; ++step) {
        if (const auto fault = collect_step(actor, batch, recorder, step, envs, part.finished)) {
          part.fault = fault;
          return;
        }
        if (step % kStepsPerLook == 0) poll();
      }
    });
    poll();
    for (const Collection& part : parts) {
      if (part.fault && (!whole.fault || part.fault->step < whole.fault->step)) {
        whole.fault = part.fault;
      }
    }
  }

  whole.interrupted = stopped;
  for (Collection& part : parts) {
    std::move(part.finished.begin(), part.finished.end(), std::back_inserter(whole.finished));
  }
  std::sort(whole.finished.begin(), whole.finished.end(),
            [](const FinishedEpisode& a, const FinishedEpisode& b) { return a.row < b.row; });
  return whole;
}

}  // namespace fastrl
