// Discounted sums and GAE. Fused: TD error, trace, advantage and return.
#include "core/launch.cuh"
#include "ops/scan/scan_cuda.h"

namespace fastrl::cuda {
namespace {

// The recurrence is sequential but its loads are not, so this many steps are loaded at once.
constexpr int kStepsInFlight = 8;
constexpr int kWideBlock = 128;
// Eight floats fill a sector, the least that memory delivers.
constexpr int kMostLanes = 8;
constexpr Index kShortestLongScan = 128, kWidestLongScan = 2048;

template <class T>
struct Term {
  T term, value, decay;
  bool ended;
};

template <bool IsGae, class T>
__device__ __forceinline__ Term<T> read_term(const Scan<T>& s, Index at) {
  if constexpr (IsGae) {
    const Flag terminated = s.terminated[at], truncated = s.truncated[at];
    const T value = s.values[at];
    return {math::td_error(s.rewards[at], value, s.next_values[at], terminated != 0, s.gamma),
            value, s.decay, (terminated | truncated) != 0};
  } else {
    return {s.rewards[at], 0, s.factors ? s.factors[at] : s.decay,
            s.terminated && s.terminated[at]};
  }
}

// Calls visit(at, term) for the steps of a column from `stop` - 1 down to `start`.
template <bool IsGae, class T, class Visit>
__device__ __forceinline__ void walk_back(const Scan<T>& s, Index column, Index start, Index stop,
                                          Visit visit) {
  Index at = (stop - 1) * s.width + column, left = stop - start;
  for (; left >= kStepsInFlight; left -= kStepsInFlight, at -= kStepsInFlight * s.width) {
    Term<T> terms[kStepsInFlight];
#pragma unroll
    for (int i = 0; i < kStepsInFlight; ++i) terms[i] = read_term<IsGae>(s, at - i * s.width);
#pragma unroll
    for (int i = 0; i < kStepsInFlight; ++i) visit(at - i * s.width, terms[i]);
  }
  for (; left > 0; --left, at -= s.width) visit(at, read_term<IsGae>(s, at));
}

template <bool IsGae, class T>
__device__ __forceinline__ void write_sums(const Scan<T>& s, Index column, Index start, Index stop,
                                           T later) {
  walk_back<IsGae>(s, column, start, stop, [&](Index at, const Term<T>& step) {
    s.sums[at] = later = math::scan_step(step.term, step.decay, step.ended, later);
    if (IsGae) s.returns[at] = later + step.value;
  });
}

// A thread for each column, so that a warp's loads are contiguous.
template <bool IsGae, class T>
FASTRL_KERNEL(kWideBlock)
scan_wide(const Scan<T> s) {
  for (Index column = first_index(); column < s.width; column += grid_size()) {
    write_sums<IsGae>(s, column, 0, s.steps, T(0));
  }
}

// A run of steps, as an affine map of the sum that follows it. Runs compose as single steps do.
template <class T>
struct Stretch {
  T sum, decay;
  bool ended;

  __device__ Stretch before(const Stretch& later) const {
    return {math::scan_step(sum, decay, ended, later.sum), decay * later.decay,
            ended || later.ended};
  }
};

// A block takes `lanes` columns, and each thread a stretch of one column. A thread sums its
// stretch, learns the sum of the later stretches from a scan over the block (Hillis and Steele
// 1986), and then writes its steps.
template <bool IsGae, class T>
FASTRL_KERNEL(kBlock)
scan_long(const Scan<T> s, const int lanes) {
  __shared__ Stretch<T> stretches[kBlock];
  const int thread = threadIdx.x;
  const Index column = Index(blockIdx.x) * lanes + thread % lanes;
  const Index length = column < s.width ? ceil_div(s.steps, kBlock / lanes) : 0;
  const Index start = least(thread / lanes * length, s.steps),
              stop = least(start + length, s.steps);

  Stretch<T> own{0, 1, false};
  walk_back<IsGae>(s, column, start, stop, [&](Index, const Term<T>& step) {
    own = Stretch<T>{step.term, step.decay, step.ended}.before(own);
  });
  stretches[thread] = own;
  __syncthreads();
  for (int distance = lanes; distance < kBlock; distance *= 2) {
    if (thread + distance < kBlock) own = own.before(stretches[thread + distance]);
    __syncthreads();
    stretches[thread] = own;
    __syncthreads();
  }
  const T later = thread + lanes < kBlock ? stretches[thread + lanes].sum : T(0);
  write_sums<IsGae>(s, column, start, stop, later);
}

template <bool IsGae, class T>
void launch_scan(const Scan<T>& s, Stream stream) {
  if (s.steps >= kShortestLongScan && s.width <= kWidestLongScan) {
    const int lanes = power_of_two(s.width, kMostLanes);
    launch("scan_long", scan_long<IsGae, T>, ceil_div(s.width, lanes), kBlock, stream, s, lanes);
  } else {
    launch("scan_wide", scan_wide<IsGae, T>, blocks_for(s.width, kWideBlock), kWideBlock, stream,
           s);
  }
}

}  // namespace

template <class T>
void scan(const Scan<T>& s, Stream stream) {
  s.values ? launch_scan<true>(s, stream) : launch_scan<false>(s, stream);
}

template void scan(const Scan<float>&, Stream);
template void scan(const Scan<double>&, Stream);

}  // namespace fastrl::cuda
