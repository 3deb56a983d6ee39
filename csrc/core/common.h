#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

// Forced inlining keeps code built for one instruction set out of another's callers. For a
// function that is too large to inline, a copy of its own in each object does the same. nvcc
// would inline such a function anyway, so FASTRL_LARGE forbids that where compiling takes minutes.
#ifdef __CUDACC__
#define FASTRL_INLINE __host__ __device__ __forceinline__
#define FASTRL_LOCAL static __host__ __device__ inline
#define FASTRL_LARGE static __host__ __device__ __noinline__
#else
#define FASTRL_INLINE inline __attribute__((always_inline))
#define FASTRL_LOCAL static inline
#define FASTRL_LARGE static inline
#endif

namespace fastrl {

using Index = std::int64_t;
using Flag = std::uint8_t;  // Any non-zero byte is true.

FASTRL_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FASTRL_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
FASTRL_INLINE constexpr Index least(Index a, Index b) { return a < b ? a : b; }

// Some rows of a table: those listed in `indices`, or without a list, those from `first` on.
struct Rows {
  const Index* indices = nullptr;
  Index first = 0;
  Index count = 0;

  FASTRL_INLINE Index operator[](Index i) const { return indices ? indices[first + i] : first + i; }
  FASTRL_INLINE Rows slice(Index start, Index most) const {
    return {indices, first + start, least(most, count - start)};
  }
};

// Reaches Python as fastrl.FastRLError.
struct InputError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw InputError(message.str());
}

template <class... Parts>
inline void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace fastrl
