#include "ops/distributions/sde_noise.h"

#include <cmath>

namespace fastrl {

SdeNoise::SdeNoise(const Spec& spec)
    : spec_(spec),
      draws_(spec.envs),
      matrices_(spec.envs * spec.features * spec.dims),
      normals_(spec.envs * spec.dims) {}

PolicyOutputs SdeNoise::with_normals(PolicyOutputs outputs, Rows range, std::uint32_t first_stream,
                                     Index step, std::uint64_t noise_step) {
  const Index features = spec_.features, dims = spec_.dims;
  for (Index env = range.first; env < range.first + range.count; ++env) {
    Index age = spec_.episode_steps ? spec_.episode_steps[env] : step;
    if (spec_.sample_freq > 0) age %= spec_.sample_freq;
    const Draw wanted{noise_step - age, first_stream + std::uint32_t(env), true};
    float* const matrix = &matrices_[env * features * dims];
    if (Draw& last = draws_[env];
        !last.is_made || last.step != wanted.step || last.stream != wanted.stream) {
      draw_row({spec_.key, first_stream}, wanted.step, env, features * dims, matrix, 1);
      last = wanted;
    }
    const float* const x = spec_.x + env * features;
    for (Index j = 0; j < dims; ++j) {
      float noise = 0;
      for (Index i = 0; i < features; ++i) {
        noise += x[i] * (spec_.std[i * dims + j] * matrix[i * dims + j]);
      }
      normals_[env * dims + j] = noise * std::exp(-outputs.log_std[env * dims + j]);
    }
  }
  outputs.normals = normals_.data();
  return outputs;
}

}  // namespace fastrl
