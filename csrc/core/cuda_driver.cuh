// The few calls to CUDA's runtime and driver that launching needs.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace fastrl::cuda {

inline void check(cudaError_t status, const char* action, const char* subject = "") {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next launch would report this error too.
  throw std::runtime_error(std::string("CUDA could not ") + action + subject + ": " +
                           cudaGetErrorString(status));
}

struct Driver {
  static void* context() {
    static const auto get_current = find<int(void**)>("cuCtxGetCurrent");
    void* current = nullptr;
    get_current(&current);  // It fails only before the driver has started, when there is none.
    return current;
  }

  static void set_context(void* context) {
    static const auto set_current = find<int(void*)>("cuCtxSetCurrent");
    set_current(context);
  }

  static int device() {
    int current = 0;
    check(cudaGetDevice(&current), "find the current device");
    return current;
  }

  static void set_device(int device) { check(cudaSetDevice(device), "select the device"); }

 private:
  // The driver is looked up and not linked, so that the module imports on a machine without one.
  template <class Function>
  static Function* find(const char* name) {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    void* symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) throw std::runtime_error(std::string("no CUDA driver provides ") + name);
    return reinterpret_cast<Function*>(symbol);
  }
};

}  // namespace fastrl::cuda
