// PCG64 (O'Neill 2014; XSL-RR 128/64), seeded and drawn from as numpy.random.Generator does, so
// that a seed gives the episode that it gives in Gymnasium.
#pragma once

#include "core/common.h"

namespace fastrl::envs {

class Pcg64 {
 public:
  // `words` come from numpy.random.SeedSequence(seed).generate_state(4, uint64).
  FASTRL_INLINE void seed(const std::uint64_t* words) {
    split(join(words[2], words[3]) << 1 | 1, increment_);
    split(join(increment_[0], increment_[1]) + join(words[0], words[1]), state_);
    spare_ = has_spare_ = 0;
    next();
  }

  FASTRL_INLINE double uniform(double low, double high) {
    return low + (high - low) * (double(next() >> 11) * 0x1p-53);
  }

  // A uniform integer in [low, high), by Lemire's (2019) multiplication and rejection.
  FASTRL_INLINE int integer(int low, int high) {
    const auto range = std::uint32_t(high - low);
    const std::uint32_t biased = (0 - range) % range;
    std::uint64_t scaled = std::uint64_t(next_half()) * range;
    // The bound is never reached by a seeded generator. It keeps an unseeded one from hanging.
    for (int tries = 0; std::uint32_t(scaled) < biased && tries < 128; ++tries) {
      scaled = std::uint64_t(next_half()) * range;
    }
    return low + int(scaled >> 32);
  }

 private:
  using Wide = __uint128_t;

  static FASTRL_INLINE Wide join(std::uint64_t high, std::uint64_t low) {
    return Wide(high) << 64 | low;
  }
  static FASTRL_INLINE void split(Wide value, std::uint64_t* halves) {
    halves[0] = std::uint64_t(value >> 64);
    halves[1] = std::uint64_t(value);
  }

  FASTRL_INLINE std::uint64_t next() {
    const Wide multiplier = join(0x2360ED051FC65DA4, 0x4385DF649FCCF645);
    split(join(state_[0], state_[1]) * multiplier + join(increment_[0], increment_[1]), state_);
    const std::uint64_t folded = state_[0] ^ state_[1], turn = state_[0] >> 58;
    return folded >> turn | folded << (-turn & 63);
  }

  FASTRL_INLINE std::uint32_t next_half() {
    has_spare_ = !has_spare_;
    if (!has_spare_) return spare_;
    const std::uint64_t both = next();
    spare_ = std::uint32_t(both >> 32);
    return std::uint32_t(both);
  }

  std::uint64_t state_[2], increment_[2];
  std::uint32_t spare_, has_spare_;
};

}  // namespace fastrl::envs
