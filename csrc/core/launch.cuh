// Launching a kernel, and what kernels share. Without nvcc, tests/support/emulator.h gives CUDA's
// keywords and `emulate`, so that these sources run on a CPU.
#pragma once

#include <cfloat>

#include "core/cuda.h"
#include "core/device_guard.h"

#ifdef __CUDACC__
#include "core/cuda_driver.cuh"
#endif

// With a minimum of one block per multiprocessor, ptxas does not spill registers to fit more
// blocks.
#define FASTRL_KERNEL(threads) __global__ void __launch_bounds__(threads, 1)
// For a kernel that hides its latency only if several blocks share a multiprocessor.
#define FASTRL_SHARING_KERNEL(threads, blocks) __global__ void __launch_bounds__(threads, blocks)

namespace fastrl::cuda {

constexpr int kBlock = 256;
// Kernels stride over what a grid of this size does not cover.
constexpr Index kMostBlocks = Index(1) << 20;

inline Index blocks_for(Index count, int threads = kBlock) {
  return least(ceil_div(count, threads), kMostBlocks);
}

struct BlockShape {
  int threads, shared_bytes;

  BlockShape(int threads, int shared_bytes = 0) : threads(threads), shared_bytes(shared_bytes) {}
};

template <class... Parameters, class... Arguments>
void launch([[maybe_unused]] const char* name, void (*kernel)(Parameters...), Index blocks,
            BlockShape block, Stream stream, const Arguments&... arguments) {
  if (blocks == 0) return;
  const DeviceGuard<Driver> guard(stream.device);
#ifdef __CUDACC__
  constexpr int kSharedBytesWithoutOptIn = 48 << 10;
  if (block.shared_bytes > kSharedBytesWithoutOptIn) {
    const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
    check(cudaFuncSetAttribute(kernel, attribute, block.shared_bytes), "get shared memory for ",
          name);
  }
  const auto handle = reinterpret_cast<cudaStream_t>(stream.handle);
  kernel<<<unsigned(blocks), block.threads, block.shared_bytes, handle>>>(arguments...);
  check(cudaGetLastError(), "launch ", name);
#else
  emulate(name, blocks, block.threads, block.shared_bytes, [=] { kernel(arguments...); });
#endif
}

// The `shared_bytes` that the launch asked for, aligned to 16 bytes.
__device__ __forceinline__ float* dynamic_shared_memory() {
#ifdef __CUDACC__
  extern __shared__ float4 memory[];
  return reinterpret_cast<float*>(memory);
#else
  return emulator::dynamic_shared_memory;
#endif
}

__device__ inline Index first_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline Index grid_size() { return Index(gridDim.x) * blockDim.x; }

FASTRL_INLINE bool is_finite(double x) { return x >= -DBL_MAX && x <= DBL_MAX; }

// The smallest power of two that holds `count`, up to `most`.
inline int power_of_two(Index count, int most) {
  int power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

// Merges the values of a block of `Threads` threads in a fixed order, and gives each the result.
// With `lanes`, a power of two, threads merge only with those that are a multiple of it away.
template <int Threads = kBlock, class T, class Merge>
__device__ T merged_over_block(const T& value, Merge merge, int lanes = 1) {
  __shared__ T slots[Threads];
  const int thread = threadIdx.x;
  slots[thread] = value;
  __syncthreads();
  for (int distance = Threads / 2; distance >= lanes; distance /= 2) {
    if (thread < distance) slots[thread] = merge(slots[thread], slots[thread + distance]);
    __syncthreads();
  }
  const T result = slots[thread % lanes];
  __syncthreads();
  return result;
}

struct Add {
  template <class T>
  __device__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

template <class T>
struct PrefixSum {
  T before;  // The sum over the lower threads.
  T total;
};

// A scan over a block of kBlock threads (Hillis and Steele 1986).
template <class T>
__device__ PrefixSum<T> prefix_sum_over_block(T value) {
  __shared__ T sums[kBlock];
  const int thread = threadIdx.x;
  sums[thread] = value;
  __syncthreads();
  for (int distance = 1; distance < kBlock; distance *= 2) {
    if (thread >= distance) value = sums[thread - distance] + value;
    __syncthreads();
    sums[thread] = value;
    __syncthreads();
  }
  const PrefixSum<T> result{thread ? sums[thread - 1] : T{}, sums[kBlock - 1]};
  __syncthreads();
  return result;
}

static_assert(kMostParts <= kBlock, "a block merges the partial results, one to a thread");

}  // namespace fastrl::cuda
