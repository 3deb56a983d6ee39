// What the bindings of fastrl._cuda share. A function's last argument is the handle of a stream on
// its tensors' device. Shapes, dtypes and devices are checked here. Values are not, since reading
// them would wait for the device.
#pragma once

#include "bindings/bindings.h"
#include "nn/fused_mlp_cuda.h"

namespace fastrl {

using Object = py::handle;
using Objects = std::vector<py::object>;
using Handle = std::uintptr_t;

void bind_cuda_ops(py::module_& module);
void bind_cuda_collection(py::module_& module);
void bind_cuda_fused_mlp(py::module_& module);
void bind_cuda_fused_update(py::module_& module);

struct BoundFusedMlp {
  Arguments tensors;
  cuda::FusedMlp mlp;
};

// `leading` is the shape of the log-probabilities.
cuda::PolicySamples hold_policy_samples(Arguments& args, const cuda::FusedMlp& mlp,
                                        const Shape& leading, Object keys, std::uint32_t first_env,
                                        std::uint64_t step, Object actions, Object log_probs);

inline Rows hold_rows(Arguments& args, Object rows) {
  const Index count = Tensor(rows, "rows").length(0, 1);
  return {args.read<Index>(rows, "rows", {count}), 0, count};
}

inline Shape extended(Shape shape, Index length) {
  shape.push_back(length);
  return shape;
}

}  // namespace fastrl
