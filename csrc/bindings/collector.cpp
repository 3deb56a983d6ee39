// Binds the native collector, which reuses the network, sampler, environments and recorder that the
// Python rollout loop would call one by one.
#include "rollout/collector.h"

#include <cstring>

#include "bindings/envs.h"
#include "bindings/network.h"
#include "bindings/policy_inputs.h"

namespace fastrl {
namespace {

using Forwards = std::vector<const BoundForward*>;

bool are_the_same(const EnvBuffers& a, const EnvBuffers& b) {
  return std::memcmp(&a, &b, sizeof(EnvBuffers)) == 0;
}

void require_one_pipeline(const Forwards& forwards, const BoundSampler& sampler,
                          const envs::Batch& batch, const PolicyInputs* inputs,
                          const Recorder& recorder) {
  const EnvBuffers& buffers = inputs ? inputs->inputs() : batch.buffers();
  const envs::Kind& descriptor = batch.descriptor();
  require(!inputs || are_the_same(inputs->steps(), batch.buffers()),
          "the input vectors are made from other environments' steps");
  require(!forwards.empty(), "a collector needs a network");
  for (const BoundForward* forward : forwards) {
    require(forward && forward->inputs == buffers.observations && forward->rows == buffers.envs &&
                forward->network.compiled->row_size() == buffers.observation_size,
            "the network does not read these environments' observations");
  }
  const BoundForward& actor = *forwards[0];
  require(sampler.outputs.policy == actor.outputs.heads[kPolicyHead] &&
              sampler.outputs.log_std == actor.outputs.heads[kLogStdHead] &&
              sampler.rows == actor.rows &&
              sampler.parts.outputs() == actor.network.compiled->head_size(kPolicyHead),
          "the sampler does not read this network's outputs");
  require(descriptor.classes
              ? sampler.fields.classes && sampler.parts.logits == descriptor.classes
              : !sampler.fields.classes && (batch.is_user_env() || !sampler.parts.segments) &&
                    sampler.parts.entries() == descriptor.action_size,
          "the policy's outputs do not fit the actions of ", descriptor.id);
  require(are_the_same(recorder.buffers(), buffers) && recorder.steps() == sampler.steps,
          "the recorder is for other environments, or another number of steps");
}

// Returns None on success. If a value was not finite, returns the step and where the environments
// hold the value, or None in place of the latter if it came from the policy.
py::object collect_rollout(const Forwards& forwards, const BoundSampler& sampler, BoundEnvs& bound,
                           const BoundPolicyInputs* bound_inputs, BoundRecorder& recorded,
                           std::uint64_t noise_step) {
  const BoundEnvs::Claim claim(bound);
  const PolicyInputs* inputs = bound_inputs ? &bound_inputs->inputs : nullptr;
  require_one_pipeline(forwards, sampler, bound.batch, inputs, recorded.recorder);
  std::vector<StepForward> steps;
  for (const BoundForward* forward : forwards) {
    steps.push_back({*forward->network.compiled, forward->outputs});
  }
  const Actor actor{steps,
                    inputs,
                    sampler.parts,
                    sampler.fields,
                    sampler.noise,
                    noise_step,
                    sampler.exploration ? &*sampler.exploration : nullptr,
                    sampler.epsilon_greedy,
                    sampler.sde_noise.get()};
  Collection collection;
  {
    const py::gil_scoped_release release;
    collection = collect(actor, bound.batch, recorded.recorder, sampler.threads, [] {
      const py::gil_scoped_acquire acquire;
      return PyErr_CheckSignals() != 0;
    });
  }
  if (collection.interrupted) throw py::error_already_set();
  if (const auto& fault = collection.fault) return py::make_tuple(fault->step, cast(fault->in_env));
  for (FinishedEpisode& entry : collection.finished) recorded.finished.push_back(std::move(entry));
  return py::none();
}

}  // namespace

void bind_collector(py::module_& module) { module.def("collect", &collect_rollout); }

}  // namespace fastrl
