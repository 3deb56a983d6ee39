#include "bindings/bindings.h"
#include "core/isa.h"
#include "core/kernels.h"

PYBIND11_MODULE(_core, module) {
  using namespace fastrl;
  translate_input_errors();
#ifdef __clang__
  module.attr("compiler") = "Clang " __clang_version__;
#else
  module.attr("compiler") = "GCC " __VERSION__;
#endif
  module.def("available_isas", &available_isas);
  module.def("select_isa", &select_isa);
  module.def("has_bfloat16", &has_bfloat16);
  module.def("isa", [] { return kernels().name; });
  bind_scan(module);
  bind_ppo(module);
  bind_graph(module);
  bind_network(module);
  bind_nn_losses(module);
  bind_nn_gradients(module);
  bind_adam(module);
  bind_moments(module);
  bind_ranks(module);
  bind_shared_sum(module);
  bind_rollout(module);
  bind_policy_inputs(module);
  bind_replay(module);
  bind_td(module);
  bind_envs(module);
  bind_collector(module);
}
