// The descriptors of all environments, compiled once per instruction set. Fused multiply-adds are
// off, because NumPy and Box2D do not use them, so that every instruction set gives the same bits.
#include <iterator>

#include "all_tasks.h"
#include "envs/run.h"

namespace fastrl::FASTRL_ISA {
namespace {

template <class Env, bool Resets>
void run(const envs::CopyTables& tables, Rows rows) {
  envs::run_rows<Env, FASTRL_VECTOR_BYTES, envs::kMostCopies, Resets>(tables, rows);
}

template <class Env>
void bounds(const double* parameters, envs::Interval* observations, envs::Interval* actions) {
  static_assert(sizeof(typename Env::Parameters) / sizeof(double) == std::size(Env::kParameters),
                "Parameters needs a double for each of kParameters, in the same order");
  Env::bounds(envs::read_parameters<Env>(parameters), observations, actions);
}

template <class Env>
constexpr envs::Kind descriptor{Env::kId,
                                Env::kObservationSize,
                                Env::kActionSize,
                                Env::kClasses,
                                Env::kMaxEpisodeSteps,
                                sizeof(envs::Record<Env>),
                                std::data(Env::kParameters),
                                int(std::size(Env::kParameters)),
                                bounds<Env>,
                                run<Env, true>,
                                run<Env, false>};

#define FASTRL_DESCRIPTOR(name) descriptor<envs::name::Env>,
constexpr envs::Kind descriptors[] = {FASTRL_EACH_TASK(FASTRL_DESCRIPTOR)};

}  // namespace

extern constexpr envs::Kinds env_descriptors{descriptors, int(std::size(descriptors))};

}  // namespace fastrl::FASTRL_ISA
