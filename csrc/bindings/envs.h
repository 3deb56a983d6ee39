#pragma once

#include "bindings/rollout.h"
#include "envs/batch.h"

namespace fastrl {

struct BoundEnvs {
  Arguments tensors;
  envs::Batch batch;
  const double* actions;
  int threads;
  bool busy = false;

  BoundEnvs(const std::string& id, const std::vector<double>& parameters, Index max_episode_steps,
            py::handle records, py::handle action_table, const BoundEnvBuffers& buffers,
            Index thread_count);
  // Instances of a CompiledEnv. The caller must keep the code at `function` alive. `classes` is
  // zero unless the action is a single class.
  BoundEnvs(std::uintptr_t function, py::handle shared, int classes,
            const std::vector<std::pair<double, double>>& action_bounds, Index max_episode_steps,
            py::handle records, py::handle action_table, py::handle failures,
            const BoundEnvBuffers& buffers, Index thread_count);

  // Marks the environments as busy, because they are stepped without the GIL. Every use takes a
  // claim, and must hold the GIL while it creates and destroys it.
  class Claim {
   public:
    explicit Claim(BoundEnvs& envs) : busy_(envs.busy) {
      require(!busy_, "these environments are in use by another thread");
      busy_ = true;
    }
    ~Claim() { busy_ = false; }

   private:
    bool& busy_;
  };
};

}  // namespace fastrl
