// The table of SIMD kernels, one per instruction set. They run on one thread, allocate nothing and
// trust their arguments; the files beside this one cut the work up and hand it to them.
#pragma once

#include "core/common.h"
#include "envs/kind.h"
#include "nn/layers/activation_math.h"
#include "ops/adam/adam_math.h"
#include "ops/moments/standardize_math.h"
#include "ops/ppo_loss/ppo_loss_math.h"
#include "ops/scan/scan_math.h"

namespace fastrl {

using math::WeightedSums;

// A tile holds up to kTileRows rows transposed: feature f of row r is tile[f * kTileStride + r].
// With rows along the SIMD lanes, layers of any width need no padding, weights need no packing,
// and the loss vectorises across rows. Tiles are aligned to 64 bytes.
constexpr Index kTileRows = 64;
// An odd number of cache lines, so that a tile's features spread over all of the cache's sets.
constexpr Index kTileStride = 80;
constexpr Index kMaxLanes = 16;

// The most columns that one call of a scan kernel takes: many, since memory is slow in short runs.
constexpr Index kScanColumns = 16384;

// The network's side of the loss for one tile. Masked logits are overwritten.
template <class T>
struct PpoTiles {
  T *policy = nullptr, *log_std = nullptr, *value = nullptr;
  T *d_policy = nullptr, *d_log_std = nullptr, *d_value = nullptr;
  T* scratch = nullptr;                   // Two tiles of the policy's width.
  bool shared_log_std = false;            // Every row has the same.
  const T* proximal_log_probs = nullptr;  // If set, the ratio to these is what is clipped.
};

// What may join PPO's loss. The tables are row-major, and null pointers are left out.
struct Penalties {
  // The outputs of another policy, whose divergence from this one is measured and weighted.
  const float *reference_policy = nullptr, *reference_log_std = nullptr;
  double kl_coef = 0;
  bool reference_is_proximal = false;
  // For each dimension, (mean - centre) * scale is 1 at the upper bound of the actions.
  const float *bounds_centre = nullptr, *bounds_scale = nullptr;
  double bounds_coef = 0;

  FASTRL_INLINE bool any() const { return reference_policy || bounds_centre; }
};
// How many tiles of the policy's width they add to the loss's scratch.
constexpr Index kPenaltyScratchTiles = 2;

// The Fisher metric of one tile's distributions.
struct MetricTile {
  ActionParts parts;
  Index count;
  float weight;  // Of each row.
  const float *policy, *log_std;
  float *d_policy, *d_log_std;  // Multiplied in place.
  float* scratch;               // A tile of the policy's width.
};

struct PpoSums {
  double policy_loss = 0, value_loss = 0, entropy = 0, approx_kl = 0, clip_fraction = 0;
  double kl = 0, bounds = 0;
  bool illegal_action = false;
};

template <class T>
struct TypedKernels {
  void (*scan)(const Scan<T>& scan, Index first_column, Index columns);
  // Rows are `stride` apart in the table. Lanes past the last row are set to zero.
  void (*rows_to_tile)(const T* table, Index stride, Index width, Rows rows, T* tile);
  void (*tile_to_rows)(const T* tile, Index width, Index count, T* table, Index stride);
  // Adds each feature's sum over the rows to `sums`.
  void (*sum_tile)(const T* tile, Index width, Index count, double* sums);
  // Sums of weight * (value - origin)^k over the rows; without weights, each counts once.
  WeightedSums (*weighted_sums)(const T* values, const T* weights, Rows rows, double origin);
  void (*ppo_tile)(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows,
                   const PpoTiles<T>& tiles, PpoSums& sums);
  // Per column, adds (x - origin) to `sums` and its square to `squares`.
  void (*column_sums)(const T* table, Index width, Rows rows, const double* origin, double* sums,
                      double* squares);
};

// One dense layer on one tile. The bias follows the [outputs, inputs] weights in `parameters`.
struct DenseTile {
  Index inputs, outputs, count;
  Activation activation;
  const float *parameters, *x;
  float* y;
};

struct DenseGradients {
  float* d_y;           // Overwritten.
  float* d_parameters;  // May be null.
  bool add_to_parameters;
  float* d_x;
  Index first_x;  // The inputs before this one get no gradient.
  bool add_to_x, x_is_rectified;
  float* scratch;  // dense_scratch_size floats.
};

FASTRL_INLINE constexpr Index dense_scratch_size(Index inputs, Index outputs) {
  return kTileRows * (round_up(inputs, kMaxLanes) + kMaxLanes) + outputs * kMaxLanes;
}

// Actions in [-1, 1], from flat tables that are padded to whole vectors. With log_std they are
// tanh(mean + std * noise), and otherwise tanh(mean) + noise, each part clipped.
struct TanhGaussianArgs {
  Index size;
  const float *mean, *log_std;
  float* noise;  // Standard normals. With log_std, they are multiplied by the std.
  float noise_std, noise_clip;
  float *actions, *tanh_derivatives;  // A slope is tanh's derivative.
  float* log_densities;
};

struct Kernels {
  const char* name;
  TypedKernels<float> f32;
  TypedKernels<double> f64;
  // clamp((x - shift) * scale, -limit, limit) per feature, in place.
  void (*scale_tile)(float* tile, Index width, Index count, const float* shift, const float* scale,
                     const float* limit);
  // Sets a logit to minus infinity where the mask is zero. It overwrites the masks past `count`.
  void (*mask_tile)(float* logits, Index width, Index count, float* masks);
  void (*dense_forward)(const DenseTile& layer);
  void (*dense_backward)(const DenseTile& layer, const DenseGradients& gradients);
  // The change of the outputs that follows from those of the parameters and, unless null, of x.
  void (*dense_tangent)(const DenseTile& layer, const float* d_parameters, const float* d_x,
                        float* d_y);
  void (*penalized_ppo_tile)(const PpoBatch<float>& batch, const Penalties& penalties,
                             const PpoScale& scale, Rows rows, const PpoTiles<float>& tiles,
                             PpoSums& sums);
  void (*value_tile)(const ValueTargets<float>& targets, double sample_weight, Rows rows,
                     const float* values, float* d_values, double& error_sum);
  void (*metric_tile)(const MetricTile& tile);
  // `draws` arrives as a uniform for each class and a normal for each mean, and leaves as the
  // actions. `scratch` is two tiles of the policy's width.
  void (*sample_tile)(const ActionParts& parts, const float* policy, const float* log_std,
                      Index count, float* draws, float* log_probs, float* scratch);
  void (*add)(float* target, const float* source, Index size);
  double (*sum_squares)(const float* values, Index size);
  void (*adam)(const math::AdamStep& step, const float* gradients, float* parameters, float* means,
               float* squares, Index size);
  void (*lerp)(float* target, const float* source, float weight, Index size);
  void (*tanh_gaussian)(const TanhGaussianArgs& args);
  const envs::Kinds* envs;
};

// The table in use: the best that this processor runs, unless another was selected.
const Kernels& kernels();

template <class T>
const TypedKernels<T>& typed_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return kernels().f32;
  } else {
    return kernels().f64;
  }
}

}  // namespace fastrl
