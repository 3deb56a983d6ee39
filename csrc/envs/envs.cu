// The native environments, a thread for each copy. Resets have a launch of their own, so that a
// step does not carry their registers. Compiled without fused multiply-adds, as on the CPU.
#include "core/launch.cuh"
#include "envs/envs_cuda.h"
#include "envs/run.h"
#include "gpu_tasks.h"

namespace fastrl::cuda {
namespace {

// Small blocks spread a few thousand copies over all multiprocessors.
constexpr int kEnvBlock = 64;

template <class Env>
__device__ __forceinline__ envs::RecordHeader& header_of(const EnvStep& s, Index env) {
  return reinterpret_cast<envs::Record<Env>*>(s.records)[env].header;
}

template <class Env, bool Resets>
__device__ __forceinline__ void run_copy(const EnvStep& s, Index env, const float* action) {
  const EnvBuffers& b = s.buffers;
  const envs::CopyTables own{s.parameters,    &header_of<Env>(s, env),
                             action,          b.observations + env * Env::kObservationSize,
                             b.rewards + env, b.terminated + env};
  envs::run_rows<Env, 0, 1, Resets>(own, {nullptr, 0, 1});
}

template <class Env>
FASTRL_KERNEL(kEnvBlock) step_copies(const EnvStep s) {
  const EnvBuffers& b = s.buffers;
  for (Index env = first_index(); env < b.envs; env += grid_size()) {
    envs::RecordHeader& episode = header_of<Env>(s, env);
    b.valid[env] = episode.running != 0;
    if (!episode.running) {
      b.rewards[env] = 0;
      b.terminated[env] = b.truncated[env] = false;
      continue;
    }
    float action[Env::kActionSize];
    for (int i = 0; i < Env::kActionSize; ++i) {
      if constexpr (Env::kClasses != 0) {
        action[i] = float(s.classes[env]);
      } else {
        const float sampled = s.actions[env * Env::kActionSize + i];
        action[i] = math::at_most(math::at_least(sampled, s.low[i]), s.high[i]);
      }
    }
    run_copy<Env, false>(s, env, action);
    envs::count_step(episode, s.max_episode_steps, b, env);
  }
}

template <class Env>
FASTRL_KERNEL(kEnvBlock) restart_copies(const EnvStep s) {
  for (Index env = first_index(); env < s.buffers.envs; env += grid_size()) {
    envs::RecordHeader& episode = header_of<Env>(s, env);
    if (episode.running) continue;
    const float no_action[Env::kActionSize] = {};
    run_copy<Env, true>(s, env, no_action);
    episode.begin();
  }
}

template <class Env>
void step(const EnvStep& s, Stream stream) {
  const Index blocks = blocks_for(s.buffers.envs, kEnvBlock);
  launch("step_copies", step_copies<Env>, blocks, kEnvBlock, stream, s);
  launch("restart_copies", restart_copies<Env>, blocks, kEnvBlock, stream, s);
}

template <class Env>
EnvKind kind() {
  return {
      Env::kId,      Env::kObservationSize,     Env::kActionSize,
      Env::kClasses, sizeof(envs::Record<Env>), sizeof(typename Env::Parameters) / sizeof(double),
      step<Env>};
}

}  // namespace

const std::vector<EnvKind>& env_kinds() {
#define FASTRL_KIND(name) kind<envs::name::Env>(),
  static const std::vector<EnvKind> kinds{FASTRL_EACH_TASK(FASTRL_KIND)};
  return kinds;
}

}  // namespace fastrl::cuda
