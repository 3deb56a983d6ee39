// What the kernels use of CUDA, for a host compiler. Include it before anything else.
#pragma once

#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time, so one copy serves.
#define __shared__ static
#define __syncthreads() emulator::wait_at(__FILE__, __LINE__)

namespace emulator {
struct Coordinate {
  unsigned x;
};
void wait_at(const char* file, int line);
}  // namespace emulator

extern emulator::Coordinate threadIdx, blockIdx, blockDim, gridDim;

// Runs the threads of each block in turn, each as far as its next barrier. Throws for a launch that
// CUDA would refuse, and for a barrier that not all threads of a block reach.
void emulate(std::int64_t blocks, int threads, const std::function<void()>& kernel);
