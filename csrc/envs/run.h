// Resets or steps the selected environment instances. A CPU takes up to kMostCopies of them, in
// vectors of `Bytes`. A CUDA thread takes one, with `Bytes` zero.
#pragma once

#include "envs/task.h"

namespace fastrl::envs {

template <class Env>
struct Record {
  RecordHeader header;
  typename Env::State state;
};

template <class Env>
FASTRL_INLINE typename Env::Parameters read_parameters(const double* values) {
  typename Env::Parameters parameters{};
  if constexpr (!std::is_empty_v<typename Env::Parameters>)
    memcpy(&parameters, values, sizeof(parameters));
  return parameters;
}

template <class Env, int Bytes, int Most, bool Resets>
FASTRL_INLINE void run_rows(const CopyTables& tables, Rows rows) {
  const auto parameters = read_parameters<Env>(tables.parameters);
  const int count = int(rows.count);
  if (count <= 0) return;
  Copy<typename Env::State> copies[Most];
  for (int i = 0; i < count; ++i) {
    Record<Env>& record = static_cast<Record<Env>*>(tables.records)[rows[i]];
    copies[i] = {&record.state, &record.header.random, tables.actions + rows[i] * Env::kActionSize,
                 0, false};
  }
  if constexpr (Resets) {
    Env::template reset_copies<Bytes, Most>(parameters, copies, count);
  } else {
    Env::template step_copies<Bytes, Most>(parameters, copies, count);
  }
  for (int i = 0; i < count; ++i) {
    Env::observe(*copies[i].state, tables.observations + rows[i] * Env::kObservationSize);
    if constexpr (!Resets) {
      tables.rewards[rows[i]] = copies[i].reward;
      tables.terminated[rows[i]] = copies[i].terminated;
    }
  }
}

}  // namespace fastrl::envs
