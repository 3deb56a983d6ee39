// gSDE's exploration noise (Raffin et al. 2021). It is a linear function of the actor's features x,
//   noise[j] = sum_i x[i] std[i, j] matrix[i, j],
// where each environment keeps its `matrix` of standard normals for several steps. Divided by the
// policy's standard deviation, it takes the place of the normals that a sampler would draw.
#pragma once

#include <vector>

#include "ops/distributions/sampling.h"

namespace fastrl {

class SdeNoise {
 public:
  struct Spec {
    Index envs, features, dims;
    const float* x;    // [envs, features]
    const float* std;  // [features, dims]
    std::uint64_t key;
    // A matrix lasts for `sample_freq` steps if that is positive, and at most for a rollout. If
    // `episode_steps` is given, an episode takes the place of the rollout.
    Index sample_freq;
    const Index* episode_steps;
  };

  explicit SdeNoise(const Spec& spec);

  // Returns `outputs` with the normals of a range of environments. `step` counts from the start of
  // the rollout. A matrix depends only on the stream and on the noise step at which it is drawn.
  PolicyOutputs with_normals(PolicyOutputs outputs, Rows range, std::uint32_t first_stream,
                             Index step, std::uint64_t noise_step);

 private:
  struct Draw {
    std::uint64_t step;
    std::uint32_t stream;
    bool is_made = false;
  };

  Spec spec_;
  std::vector<Draw> draws_;
  std::vector<float> matrices_, normals_;
};

}  // namespace fastrl
