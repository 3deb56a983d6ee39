#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

// The same header is compiled for several instruction sets, and the linker must not give one set's
// code to another's callers. FASTRL_INLINE prevents that by forced inlining. FASTRL_LOCAL, for
// functions that are too large to inline, gives each object file its own copy. nvcc would inline
// those anyway, so FASTRL_LARGE forbids it where compiling would take minutes.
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

// A selection of `count` rows of a row-major tensor: `indices[first]` onwards, or without
// `indices`, the consecutive rows from `first`. A row is usually one sample or one environment
// instance.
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
