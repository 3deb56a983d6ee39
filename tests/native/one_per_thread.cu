// The environments as CUDA runs them: one copy to a thread, and no vector types.
#include <string>

#include "all_tasks.h"
#include "envs/run.h"

using namespace fastrl;

template <class Env, bool Resets>
__global__ void kernel(envs::CopyTables tables, Index count) {
  const Index row = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row < count) envs::run_rows<Env, 0, 1, Resets>(tables, {nullptr, row, 1});
}

#define INSTANTIATE(name)                                                          \
  template __global__ void kernel<envs::name::Env, true>(envs::CopyTables, Index); \
  template __global__ void kernel<envs::name::Env, false>(envs::CopyTables, Index);
FASTRL_EACH_TASK(INSTANTIATE)

extern "C" void step_on_host(const char* id, int count, const double* parameters, void* records,
                             const float* actions, float* observations, double* rewards,
                             Flag* terminated) {
  const envs::CopyTables tables{parameters, records, actions, observations, rewards, terminated};
  for (Index row = 0; row < count; ++row) {
#define STEP(name)                             \
  if (std::string(id) == envs::name::Env::kId) \
    envs::run_rows<envs::name::Env, 0, 1, false>(tables, {nullptr, row, 1});
    FASTRL_EACH_TASK(STEP)
  }
}
