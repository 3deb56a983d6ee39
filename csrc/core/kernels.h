// The dispatch table of SIMD kernels, of which there is one per instruction set. A kernel runs on
// one thread, allocates nothing and trusts its arguments. Its callers split the work and check it.
#pragma once

#include "core/common.h"
#include "core/rng.h"
#include "envs/kind.h"
#include "nn/layers/activation_math.h"
#include "nn/layers/elementwise_math.h"
#include "nn/layers/recurrent_math.h"
#include "ops/adam/adam_math.h"
#include "ops/moments/standardize_math.h"
#include "ops/ppo_loss/ppo_loss_math.h"
#include "ops/quantile_loss/quantile_loss_math.h"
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
// Likewise an odd number of cache lines, for rows of that many floats.
FASTRL_INLINE constexpr Index padded_stride(Index width) {
  return round_up(width, kMaxLanes) | kMaxLanes;
}

// The most columns that one call of a scan kernel takes. It is large because reading memory in
// short runs is slow.
constexpr Index kScanColumns = 16384;

// The network's outputs for one tile, and their gradients. Masked logits are overwritten.
template <class T>
struct PpoTiles {
  T *policy = nullptr, *log_std = nullptr, *value = nullptr;
  T *d_policy = nullptr, *d_log_std = nullptr, *d_value = nullptr;
  T* scratch = nullptr;         // Two tiles of the policy's width.
  bool shared_log_std = false;  // Every sample has the same log_std.
  // If set, PPO clips the ratio to these log-probabilities, not to the old ones.
  const T* proximal_log_probs = nullptr;
};

// Optional penalties on PPO's loss. The tensors are row-major, and a null pointer disables its
// penalty.
struct Penalties {
  // The outputs of a reference policy. KL(reference || policy) is reported, and weighted by
  // `kl_coef`.
  const float *reference_policy = nullptr, *reference_log_std = nullptr;
  double kl_coef = 0;
  bool reference_is_proximal = false;
  // For each dimension, (mean - centre) * scale is 1 at the upper bound of the actions.
  const float *bounds_centre = nullptr, *bounds_scale = nullptr;
  double bounds_coef = 0;

  FASTRL_INLINE bool any() const { return reference_policy || bounds_centre; }
};
// How many more scratch tiles, each of the policy's width, the penalties need.
constexpr Index kPenaltyScratchTiles = 2;

// The Fisher metric of one tile's distributions.
struct MetricTile {
  ActionParts parts;
  Index count;
  float weight;  // The weight of each sample.
  const float *policy, *log_std;
  float *d_policy, *d_log_std;  // Multiplied in place.
  float* scratch;               // A tile of the policy's width.
};

// Each thread's sums have a cache line to themselves.
struct alignas(64) PpoSums {
  double policy_loss = 0, value_loss = 0, entropy = 0, approx_kl = 0, clip_fraction = 0;
  double kl = 0, bounds = 0;
  bool illegal_action = false;
};

template <class T>
struct TypedKernels {
  void (*scan)(const Scan<T>& scan, Index first_column, Index columns);
  // Rows are `stride` apart in the source. Lanes past the last row are set to zero.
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

// One dense layer on one tile. The weights are [outputs, inputs], and the bias may be null.
struct DenseTile {
  Index inputs, outputs, count;
  Activation activation;
  const float *weights, *bias, *x;
  float* y;
  // If this is set, a forward pass of a few samples may use it, and then leaves the lanes past them
  // as they are. The outputs must be a multiple of kTransposedOutputs.
  const float* transposed_weights = nullptr;
  // If this is set, the large products are in bfloat16. It has dense_bfloat16_size floats.
  float* bfloat16_scratch = nullptr;
};
constexpr Index kTransposedOutputs = 2 * kMaxLanes;

struct DenseGradients {
  float* d_y;                  // Overwritten.
  bool is_through_activation;  // The layers that read y have applied the activation's derivative.
  float *d_weights, *d_bias;   // Each may be null.
  bool add_to_parameters;
  float* d_x;
  Index first_x;  // The inputs before this one get no gradient.
  bool add_to_x, x_is_rectified;
  float* scratch;  // dense_scratch_size floats.
  // If only a single unit reads this ReLU layer, these are that unit's weights and its gradient.
  const float *reader_weights = nullptr, *d_reader = nullptr;
};

// A Jacobian-vector product: given changes in a layer's weights, bias and inputs, of which any may
// be null, it writes the change in the outputs.
struct Tangents {
  const float *weights, *bias, *x;
  float* y;
};

// One layer normalisation on one tile. The gain and the bias may be null.
struct LayerNormTile {
  Index size, count;
  float epsilon;
  const float *gain, *bias, *x;
  float *y, *normalized, *inverse_std;
};

struct LayerNormGradients {
  const float* d_y;
  float *d_gain, *d_bias;  // Each may be null.
  bool add_to_parameters;
  float* d_x;  // May be null.
  bool add_to_x;
};

FASTRL_INLINE constexpr Index dense_scratch_size(Index inputs, Index outputs) {
  return kTileRows * padded_stride(inputs) + outputs * (kMaxLanes + 3) + kTileRows;
}
// Enough for the two factors of any of the layer's products.
FASTRL_INLINE constexpr Index dense_bfloat16_size(Index inputs, Index outputs) {
  return (padded_stride(inputs) + kTileStride) * (outputs + kTileStride) / 2;
}

// The arguments of `tanh_gaussian`, as flat buffers that are padded to whole vectors. With
// `log_std`, an action is tanh(mean + std * noise). Otherwise it is tanh(mean) + noise, where the
// noise is clipped to `noise_clip` and the sum to [-1, 1].
struct TanhGaussianArgs {
  Index size;
  const float *mean, *log_std;
  float* noise;  // Standard normals. With log_std, they are multiplied by the std.
  float noise_std, noise_clip;
  float *actions, *tanh_derivatives;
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
  void (*dense_tangent)(const DenseTile& layer, const Tangents& changes);
  void (*elementwise_forward)(Function function, float coefficient, Index width, Index count,
                              const float* x, float* y, float* derivatives);
  // These two set `target` to a product, or add that product to it.
  void (*multiply_tiles)(Index width, Index count, const float* a, const float* b, float* target,
                         bool add);
  void (*scale_into_tile)(Index width, Index count, float scale, const float* source, float* target,
                          bool add);
  void (*layer_norm_forward)(const LayerNormTile& layer);
  void (*layer_norm_backward)(const LayerNormTile& layer, const LayerNormGradients& gradients);
  void (*layer_norm_tangent)(const LayerNormTile& layer, const Tangents& changes);
  void (*recurrent_step)(const RecurrentCell& cell, Index count, const float* x, float* state,
                         float* gates);
  // Sequence i starts from the hidden state at `states + rows[firsts[i]] * row_size`.
  void (*recurrent_forward)(const Unrolled& layer, const float* x, const float* states,
                            Index row_size, Rows rows, const Index* firsts, float* y);
  void (*recurrent_backward)(const Unrolled& layer, const UnrolledGradients& gradients);
  void (*recurrent_tangent)(const Unrolled& layer, const RecurrentWeights& direction,
                            const float* d_x, float* d_y);
  void (*penalized_ppo_tile)(const PpoBatch<float>& batch, const Penalties& penalties,
                             const PpoScale& scale, Rows rows, const PpoTiles<float>& tiles,
                             PpoSums& sums);
  void (*value_tile)(const ValueTargets<float>& targets, double sample_weight, Rows rows,
                     const float* values, float* d_values, double& error_sum);
  void (*quantile_tile)(const QuantileTargets& targets, double sample_weight, Rows rows,
                        const float* values, float* d_values, float* scratch, QuantileSums& sums);
  void (*move_largest_last)(float* tile, Index width, Index count, Index dropped);
  void (*metric_tile)(const MetricTile& tile);
  // Row r gets `normals` standard normals, or if that is zero one uniform, from stream r of
  // `noise`.
  void (*draw_tile)(Noise noise, std::uint64_t step, Index count, Index normals, float* tile);
  // On entry, `draws` holds a uniform for each categorical and a standard normal for each mean. On
  // return, it holds the actions. `scratch` is two tiles of the policy's width.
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

// The kernels in use: the best that this processor runs, unless another was selected.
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
