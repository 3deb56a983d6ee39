// Makes a GPU current for a launch, and then gives the thread back exactly the context it had.
//
// Restoring the previous device with cudaSetDevice would not do. A thread without a context reports
// device 0, and since CUDA 12, cudaSetDevice(0) creates a context there, which takes hundreds of
// megabytes of a GPU that the program never uses.
#pragma once

namespace fastrl::cuda {

// `Driver` wraps the CUDA calls, so that the tests can check the logic without a GPU.
template <class Driver>
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : previous_(Driver::context()) {
    has_switched_ = previous_ == nullptr || Driver::device() != device;
    if (has_switched_) Driver::set_device(device);
  }
  ~DeviceGuard() {
    if (has_switched_) Driver::set_context(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* previous_;
  bool has_switched_;
};

}  // namespace fastrl::cuda
