// The native environments, with a thread for each. This file is compiled without contracting
// multiplications and additions, so that the environments round as they do on the CPU.
#include "envs/envs_cuda.h"
#include "envs/run.h"
#include "gpu_tasks.h"
#include "rollout/fused_rollout.cuh"

namespace fastrl::cuda {
namespace {

// Small blocks spread a few thousand environments over all multiprocessors.
constexpr int kEnvBlock = 64;

// This is not inlined, so that both kernels share its code, and a reset's register use does not add
// to a step's.
template <class Env, bool Resets>
__device__ __noinline__ void simulate(const NativeEnvs& envs, Index env, const float* action) {
  const EnvBuffers& b = envs.buffers;
  const envs::CopyTables own{
      envs.parameters, reinterpret_cast<envs::Record<Env>*>(envs.records) + env,
      action,          b.observations + env * Env::kObservationSize,
      b.rewards + env, b.terminated + env};
  envs::run_rows<Env, 0, 1, Resets>(own, {nullptr, 0, 1});
}

// Steps one environment on the action in that `row`, and resets it if its episode ends.
template <class Env>
struct StepEnv {
  __device__ __forceinline__ void operator()(const NativeEnvs& envs, Index env,
                                             const Index* classes, const float* actions,
                                             Index row) const {
    const EnvBuffers& b = envs.buffers;
    envs::RecordHeader& episode = reinterpret_cast<envs::Record<Env>*>(envs.records)[env].header;
    float action[Env::kActionSize];
    for (int i = 0; i < Env::kActionSize; ++i) {
      if constexpr (Env::kClasses != 0) {
        action[i] = float(classes[row]);
      } else {
        const float sampled = actions[row * Env::kActionSize + i];
        action[i] = math::at_most(math::at_least(sampled, envs.low[i]), envs.high[i]);
      }
    }
    b.valid[env] = episode.running != 0;
    if (episode.running) {
      simulate<Env, false>(envs, env, action);
      envs::count_step(episode, envs.max_episode_steps, b, env);
    } else {
      b.rewards[env] = 0;
      b.terminated[env] = b.truncated[env] = false;
    }
    if (episode.running) return;
    for (float& entry : action) entry = 0;
    simulate<Env, true>(envs, env, action);
    episode.begin();
  }
};

template <class Env>
FASTRL_KERNEL(kEnvBlock)
step_envs(const __grid_constant__ NativeEnvs envs, const Index* const classes,
          const float* const actions) {
  for (Index env = first_index(); env < envs.buffers.envs; env += grid_size()) {
    StepEnv<Env>{}(envs, env, classes, actions, env);
  }
}

template <class Env>
void step(const NativeEnvs& envs, const Index* classes, const float* actions, Stream stream) {
  launch("step_envs", step_envs<Env>, blocks_for(envs.buffers.envs, kEnvBlock), kEnvBlock, stream,
         envs, classes, actions);
}

template <class Env>
EnvDescriptor descriptor() {
  return {
      Env::kId,      Env::kObservationSize,     Env::kActionSize,
      Env::kClasses, sizeof(envs::Record<Env>), sizeof(typename Env::Parameters) / sizeof(double),
      step<Env>,     collect<StepEnv<Env>>};
}

}  // namespace

const std::vector<EnvDescriptor>& env_descriptors() {
#define FASTRL_DESCRIPTOR(name) descriptor<envs::name::Env>(),
  static const std::vector<EnvDescriptor> descriptors{FASTRL_EACH_TASK(FASTRL_DESCRIPTOR)};
  return descriptors;
}

}  // namespace fastrl::cuda
