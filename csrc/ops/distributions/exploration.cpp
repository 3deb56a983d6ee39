#include "ops/distributions/exploration.h"

#include <algorithm>
#include <cmath>

#include "core/kernels.h"

namespace fastrl {

bool explore(const Exploration& e, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, float* actions) {
  const Index size = outputs.parts.dims;
  bool finite = true;
  for (Index row = range.first; row < range.first + range.count; ++row) {
    const bool is_new = e.terminated[row] || e.truncated[row];
    for (Index i = 0, at = row * size; i < size; ++i, ++at) {
      const RandomWords bits =
          philox(noise.key, step, noise.first_stream + std::uint32_t(row), std::uint32_t(i));
      float action = 2 * to_uniform(bits.word[2]) - 1;
      if (step >= e.random_steps) {
        float normals[2], x = outputs.policy[at];
        to_normals(bits.word[0], bits.word[1], normals);
        if (outputs.log_std) {
          x +=
              std::exp(std::clamp(outputs.log_std[at], kLowestLogStd, kHighestLogStd)) * normals[0];
        }
        finite &= std::isfinite(x);
        e.noise[at] = (is_new ? 0 : e.decay * e.noise[at]) + e.spread * normals[1];
        action = std::clamp(std::tanh(x) + e.noise[at], -1.0f, 1.0f);
      }
      actions[at] = action;
      e.scaled[at] = float(action * e.half_range[i] + e.centre[i]);
    }
  }
  return finite;
}

}  // namespace fastrl
