// Compiled once per instruction set. Nothing here may run before that set has been checked for,
// so the table is a constant.
#include "cpu/simd/adam.h"
#include "cpu/simd/dense.h"
#include "cpu/simd/metric.h"
#include "cpu/simd/penalties.h"
#include "cpu/simd/ppo.h"
#include "cpu/simd/sampling.h"
#include "cpu/simd/scan.h"
#include "cpu/simd/squash.h"
#include "cpu/simd/sums.h"
#include "cpu/simd/tile.h"

#define FASTRL_QUOTE(name) #name
#define FASTRL_NAME(name) FASTRL_QUOTE(name)

namespace fastrl::FASTRL_ISA {

extern const envs::Kinds env_kinds;

template <class T>
constexpr TypedKernels<T> typed_table{scan<T>,       rows_to_tile<T>,  tile_to_rows<T>,
                                      sum_tile<T>,   weighted_sums<T>, ppo_tile<T>,
                                      column_sums<T>};

extern constexpr Kernels table{FASTRL_NAME(FASTRL_ISA),
                               typed_table<float>,
                               typed_table<double>,
                               scale_tile,
                               mask_tile,
                               dense_forward,
                               dense_backward,
                               dense_tangent,
                               penalized_ppo_tile,
                               metric_tile,
                               sample_tile,
                               add,
                               sum_squares,
                               adam,
                               lerp,
                               squash,
                               &env_kinds};

}  // namespace fastrl::FASTRL_ISA
