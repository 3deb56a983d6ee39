// The fused network's forward pass, and one step of its policy.
#include "nn/fused_mlp.cuh"

namespace fastrl::cuda {
namespace {

// More blocks for one member would spend their time on loading the same weights.
constexpr Index kMostForwardBlocks = 768;

FASTRL_SHARING_KERNEL(kBlock, 2)
forward_tiles(const __grid_constant__ FusedMlp mlp, const __grid_constant__ ForwardPass p,
              const int tower_index, const Index blocks_per_member) {
  const Index member = blockIdx.x / blocks_per_member, member_start = member * p.rows;
  const Tower& tower = mlp.towers[tower_index];
  const TowerPass pass(mlp, tower, member);
  pass.load_weights();
  for (Index first = blockIdx.x % blocks_per_member * kTileSamples; first < p.rows;
       first += blocks_per_member * kTileSamples) {
    const int count = int(least(kTileSamples, p.rows - first)), sample = threadIdx.x;
    pass.select_rows({nullptr, member_start + first, count});
    pass.forward(p.inputs, count, int(round_up(count, 4)));
    if (sample >= count) continue;
    if (tower.has(kPolicyHead)) pass.apply_mask(p.inputs, sample);
    for (int head = 0; head < kHeadCount; ++head) {
      if (!tower.has(head) || !p.outputs[head]) continue;
      const int size = mlp.head_sizes[head];
      for (int i = 0; i < size; ++i) {
        p.outputs[head][pass.row(sample) * size + i] = pass.head(head, sample)[i];
      }
    }
  }
}

FASTRL_KERNEL(kBlock)
step_policy(const __grid_constant__ FusedMlp mlp, const Index envs, const int group_size,
            const float* const observations, const __grid_constant__ PolicySamples samples) {
  const EnvGroup group(envs, group_size);
  const TowerPass pass(mlp, mlp.tower_of(kPolicyHead), group.member);
  pass.load_weights();
  pass.select_rows({nullptr, group.first, group.count});
  const Index member_start = group.member * envs;
  sample_policy(mlp, samples, group, observations + member_start * mlp.row_size, 0,
                member_start + group.first);
}

}  // namespace

int shared_memory_limit([[maybe_unused]] int device) {
#ifdef __CUDACC__
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "find the size of shared memory");
  return bytes;
#else
  return emulator::shared_memory_limit;
#endif
}

void forward(const FusedMlp& mlp, const ForwardPass& pass, Stream stream) {
  const Index blocks_per_member = least(ceil_div(pass.rows, kTileSamples), kMostForwardBlocks);
  for (int index = 0; index < mlp.tower_count; ++index) {
    bool is_wanted = false;
    for (int head = 0; head < kHeadCount; ++head) {
      is_wanted |= pass.outputs[head] && mlp.towers[index].has(head);
    }
    if (!is_wanted) continue;
    launch("forward_tiles", forward_tiles, mlp.members * blocks_per_member,
           {kBlock, mlp.shared_bytes}, stream, mlp, pass, index, blocks_per_member);
  }
}

void act(const FusedMlp& mlp, Index envs, const float* observations, const PolicySamples& samples,
         Stream stream) {
  const int group_size = EnvGroup::size_for(mlp.members * envs);
  launch("step_policy", step_policy, mlp.members * ceil_div(envs, group_size),
         {kBlock, mlp.shared_bytes}, stream, mlp, envs, group_size, observations, samples);
}

}  // namespace fastrl::cuda
