// Launching a kernel, and what kernels share. Without nvcc, tests/cuda/emulator.h supplies CUDA's
// words and `emulate`, so that these sources run on a CPU.
#pragma once

#include <cfloat>

#include "core/cuda.h"

// Asked for one block at a time, ptxas does not spill registers to make room for more.
#define FASTRL_KERNEL(threads) __global__ void __launch_bounds__(threads, 1)

namespace fastrl::cuda {

constexpr int kBlock = 256;
// Kernels stride over what a grid of this size does not cover.
constexpr Index kMostBlocks = Index(1) << 20;

inline Index blocks_for(Index count, int threads = kBlock) {
  return least(ceil_div(count, threads), kMostBlocks);
}

#ifdef __CUDACC__
inline void check(cudaError_t status, const char* name) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA could not launch ") + name + ": " +
                           cudaGetErrorString(status));
}
#endif

template <class... Parameters, class... Arguments>
void launch([[maybe_unused]] const char* name, void (*kernel)(Parameters...), Index blocks,
            int threads, [[maybe_unused]] Stream stream, const Arguments&... arguments) {
  if (blocks == 0) return;
#ifdef __CUDACC__
  int before = 0;
  check(cudaGetDevice(&before), name);
  if (before != stream.device) check(cudaSetDevice(stream.device), name);
  kernel<<<unsigned(blocks), threads, 0, reinterpret_cast<cudaStream_t>(stream.handle)>>>(
      arguments...);
  const cudaError_t status = cudaGetLastError();
  if (before != stream.device) check(cudaSetDevice(before), name);
  check(status, name);
#else
  emulate(blocks, threads, [&] { kernel(arguments...); });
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

// Merges the values of a block of kBlock threads in a fixed order, and gives each the result. With
// `lanes`, a power of two, threads merge only with those that are a multiple of it away.
template <class T, class Merge>
__device__ T merged_over_block(const T& value, Merge merge, int lanes = 1) {
  __shared__ T slots[kBlock];
  const int thread = threadIdx.x;
  slots[thread] = value;
  __syncthreads();
  for (int distance = kBlock / 2; distance >= lanes; distance /= 2) {
    if (thread < distance) slots[thread] = merge(slots[thread], slots[thread + distance]);
    __syncthreads();
  }
  const T result = slots[thread % lanes];
  __syncthreads();
  return result;
}

static_assert(kMostParts <= kBlock, "a block merges the partial results, one to a thread");

}  // namespace fastrl::cuda
