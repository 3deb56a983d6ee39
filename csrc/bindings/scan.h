// Checks the arguments of the scans. The CPU and CUDA bindings share this code.
#pragma once

#include "bindings/tensor.h"
#include "ops/scan/scan_math.h"

namespace fastrl {

// Everything after the time axis is one row of independent columns.
template <class T>
Scan<T> scan_over(const Tensor& rewards, double gamma, double decay) {
  require(!rewards.shape().empty(), rewards.name(), " must have a time axis");
  Scan<T> scan{};
  scan.steps = rewards.shape()[0];
  scan.width = scan.steps ? rewards.numel() / scan.steps : 0;
  scan.rewards = rewards.data<T>(rewards.shape());
  scan.gamma = T(gamma);
  scan.decay = T(decay);
  return scan;
}

// Defines the scans as calls of run(scan, device, last), where `last` is their last argument.
template <class Last, class Run>
void define_scans(py::module_& module, Run run) {
  using Object = py::handle;
  module.def("discount_cumsum", [run](Object x, double gamma, Object dones, Object out, Last last) {
    const Tensor terms(x, "x");
    with_float_type(terms, [&](auto zero) {
      using T = decltype(zero);
      Arguments args;
      args.hold(terms, false);
      Scan<T> scan = scan_over<T>(terms, gamma, gamma);
      scan.terminated = args.read_optional<Flag>(dones, "dones", terms.shape());
      scan.sums = args.write<T>(out, "out", terms.shape());
      const py::gil_scoped_release release;
      run(scan, terms.device(), last);
    });
  });
  module.def("weighted_cumsum", [run](Object x, Object factors, Object out, Last last) {
    const Tensor terms(x, "x");
    Arguments args;
    args.hold(terms, false);
    Scan<float> scan = scan_over<float>(terms, 1, 1);
    scan.factors = args.read<float>(factors, "factors", terms.shape());
    scan.sums = args.write<float>(out, "out", terms.shape());
    const py::gil_scoped_release release;
    run(scan, terms.device(), last);
  });
  module.def("gae", [run](Object rewards, Object values, Object next_values, Object terminated,
                          Object truncated, double gamma, double gae_lambda, Object advantages,
                          Object returns, Last last) {
    const Tensor terms(rewards, "rewards");
    const Shape& shape = terms.shape();
    with_float_type(terms, [&](auto zero) {
      using T = decltype(zero);
      Arguments args;
      args.hold(terms, false);
      Scan<T> scan = scan_over<T>(terms, gamma, gamma * gae_lambda);
      scan.values = args.read<T>(values, "values", shape);
      scan.next_values = args.read<T>(next_values, "next_values", shape);
      scan.terminated = args.read<Flag>(terminated, "terminated", shape);
      scan.truncated = args.read<Flag>(truncated, "truncated", shape);
      scan.sums = args.write<T>(advantages, "out[0]", shape);
      scan.returns = args.write<T>(returns, "out[1]", shape);
      const py::gil_scoped_release release;
      run(scan, terms.device(), last);
    });
  });
}

}  // namespace fastrl
