// Compiled once per instruction set. Nothing here may run before that set has been checked for,
// so the table is a constant.
#include "core/sums.h"
#include "core/tile.h"
#include "nn/layers/dense_simd.h"
#include "nn/layers/elementwise_simd.h"
#include "nn/layers/layer_norm_simd.h"
#include "nn/layers/recurrent_simd.h"
#include "ops/adam/adam_simd.h"
#include "ops/distributions/metric_simd.h"
#include "ops/distributions/noise_simd.h"
#include "ops/distributions/sampling_simd.h"
#include "ops/distributions/tanh_gaussian_simd.h"
#include "ops/ppo_loss/penalties_simd.h"
#include "ops/ppo_loss/ppo_loss_simd.h"
#include "ops/quantile_loss/quantile_loss_simd.h"
#include "ops/scan/scan_simd.h"
#include "ops/td/td_simd.h"

#define FASTRL_QUOTE(name) #name
#define FASTRL_NAME(name) FASTRL_QUOTE(name)

namespace fastrl::FASTRL_ISA {

extern const envs::Kinds env_descriptors;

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
                               elementwise_forward,
                               multiply_tiles,
                               scale_into_tile,
                               layer_norm_forward,
                               layer_norm_backward,
                               layer_norm_tangent,
                               recurrent_step,
                               recurrent_forward,
                               recurrent_backward,
                               recurrent_tangent,
                               penalized_ppo_tile,
                               value_tile,
                               quantile_tile,
                               move_largest_last,
                               metric_tile,
                               draw_tile,
                               sample_tile,
                               add,
                               sum_squares,
                               adam,
                               lerp,
                               tanh_gaussian,
                               &env_descriptors};

}  // namespace fastrl::FASTRL_ISA
