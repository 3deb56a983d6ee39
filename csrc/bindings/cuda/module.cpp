#include "bindings/cuda/bindings.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace fastrl;
  translate_input_errors();
  module.attr("build") = FASTRL_CUDA_BUILD;
  bind_cuda_ops(module);
  bind_cuda_fused_mlp(module);
  bind_cuda_fused_update(module);
  bind_cuda_collection(module);
}
