// Emulates the parts of CUDA that the kernels use, so that a host compiler can build them. Include
// it before anything else.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>  // It uses __noinline__ in a sense of its own, so it must come first.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time, so a single static variable can stand for a shared one.
#define __shared__ static
#define __syncthreads() emulator::wait_at(__FILE__, __LINE__)

namespace emulator {
struct Coordinate {
  unsigned x;
};
void wait_at(const char* file, int line);

// Dynamic shared memory has exactly the size that the launch asked for, and each block finds it
// full of NaN.
extern float* dynamic_shared_memory;
// The limit is a T4's, until a test changes it.
extern int shared_memory_limit;
}  // namespace emulator

// Keeps contexts as CUDA 12 does: selecting a device creates one there, and a thread without a
// context reports device 0.
namespace fastrl::cuda {
struct Driver {
  static void* context();
  static void set_context(void* context);
  static int device();
  static void set_device(int device);
};
}  // namespace fastrl::cuda

extern emulator::Coordinate threadIdx, blockIdx, blockDim, gridDim;

// Runs the threads of each block in turn, each as far as its next barrier. Throws for a launch that
// CUDA would refuse, and for a barrier that not all threads of a block reach.
void emulate(const char* name, std::int64_t blocks, int threads, int shared_bytes,
             const std::function<void()>& kernel);
