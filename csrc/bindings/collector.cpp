// Binds the native collector, which reuses the network, sampler, environments and recorder that the
// Python rollout loop would call one by one.
#include "rollout/collector.h"

#include <cstring>

#include "bindings/envs.h"
#include "bindings/mlp.h"

namespace fastrl {
namespace {

void require_one_pipeline(const BoundForward& forward, const BoundSampler& sampler,
                          const envs::Batch& batch, const Recorder& recorder) {
  const EnvBuffers& buffers = batch.buffers();
  const envs::Kind& descriptor = batch.descriptor();
  require(forward.inputs == buffers.observations && forward.rows == buffers.envs &&
              forward.network.mlp->row_size() == buffers.observation_size,
          "the network does not read these environments' observations");
  require(sampler.outputs.policy == forward.outputs[kPolicyHead] &&
              sampler.outputs.log_std == forward.outputs[kLogStdHead] &&
              sampler.rows == forward.rows &&
              sampler.parts.outputs() == forward.network.mlp->head_size(kPolicyHead),
          "the sampler does not read this network's outputs");
  require(descriptor.classes
              ? sampler.fields.classes && sampler.parts.logits == descriptor.classes
              : !sampler.parts.segments && sampler.parts.dims == descriptor.action_size,
          "the policy's outputs do not fit the actions of ", descriptor.id);
  require(std::memcmp(&recorder.buffers(), &buffers, sizeof(buffers)) == 0 &&
              recorder.steps() == sampler.steps,
          "the recorder is for other environments, or another number of steps");
}

// Returns None on success. If a value was not finite, returns the step and where the environments
// hold the value, or None in place of the latter if it came from the policy.
py::object collect_rollout(const BoundForward& forward, const BoundSampler& sampler,
                           BoundEnvs& bound, BoundRecorder& recorded, std::uint64_t noise_step) {
  const BoundEnvs::Claim claim(bound);
  require_one_pipeline(forward, sampler, bound.batch, recorded.recorder);
  const Actor actor{*forward.network.mlp,
                    sampler.parts,
                    forward.outputs,
                    sampler.fields,
                    sampler.noise,
                    noise_step,
                    sampler.exploration ? &*sampler.exploration : nullptr};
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
