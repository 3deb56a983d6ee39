// A random permutation whose entries can be computed independently, which a GPU's shuffle needs.
//
// It is a Feistel network on the bits of the index, and so a bijection on a power of two. An index
// that lands outside the range goes through again until it is inside (Black and Rogaway 2002).
#pragma once

#include "core/rng.h"

namespace fastrl::math {

class Permutation {
 public:
  FASTRL_INLINE Permutation(Index size, std::uint64_t key, std::uint64_t step)
      : size_(size), low_keys_(philox(key, step, 0, 0)), high_keys_(philox(key, step, 0, 1)) {
    // With halves narrower than this, the few rounds would leave a small range visibly unmixed.
    int bits = 6;
    while (Index(1) << bits < size) ++bits;
    low_bits_ = bits / 2;
    high_bits_ = bits - low_bits_;
  }

  FASTRL_INLINE Index operator[](Index index) const {
    do {
      std::uint32_t low = lowest(index, low_bits_), high = std::uint32_t(index >> low_bits_);
      for (int round = 0; round < 4; ++round) {
        low ^= lowest(mix(high ^ low_keys_.word[round]), low_bits_);
        high ^= lowest(mix(low ^ high_keys_.word[round]), high_bits_);
      }
      index = Index(high) << low_bits_ | low;
    } while (index >= size_);
    return index;
  }

 private:
  static FASTRL_INLINE std::uint32_t lowest(Index value, int bits) {
    return std::uint32_t(value & ((Index(1) << bits) - 1));
  }

  // The finaliser of MurmurHash3: every bit of the result depends on every bit of x.
  static FASTRL_INLINE std::uint32_t mix(std::uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }

  Index size_;
  RandomWords low_keys_, high_keys_;
  int low_bits_, high_bits_;
};

}  // namespace fastrl::math
