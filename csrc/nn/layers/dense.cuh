// A dense layer on one tile, with its weights and activations in shared memory. All kBlock threads
// of a block call each function together.
//
// A thread keeps a patch of the product in registers, 4 by 4 where the layer is large enough to
// give every thread one. Eight 16-byte loads then feed 64 multiply-adds. Every sum runs in
// ascending order whatever the patch, so the patch's size changes no result.
#pragma once

#include "core/launch.cuh"
#include "nn/fused_mlp_cuda.h"

namespace fastrl::cuda {

struct alignas(16) Quad {
  float at[4];
};

__device__ __forceinline__ Quad load_quad(const float* first) {
  return *reinterpret_cast<const Quad*>(first);
}
__device__ __forceinline__ void store_quad(float* first, const Quad& quad) {
  *reinterpret_cast<Quad*>(first) = quad;
}

// The rollout kernels are compiled without implicit fused multiply-adds, so that the environments
// round as on the CPU. The matrix products therefore ask for the fused instruction explicitly.
__device__ __forceinline__ void multiply_add(float a, float b, float& sum) {
#ifdef __CUDACC__
  sum = __fmaf_rn(a, b, sum);
#else
  sum += a * b;
#endif
}

// Calls visit(kind), with the activation as a compile-time constant.
template <class Visit>
__device__ __forceinline__ void with_activation(Activation activation, Visit visit) {
  using A = Activation;
  if (activation == A::kTanh) return visit(std::integral_constant<A, A::kTanh>{});
  if (activation == A::kRelu) return visit(std::integral_constant<A, A::kRelu>{});
  if (activation == A::kElu) return visit(std::integral_constant<A, A::kElu>{});
  return visit(std::integral_constant<A, A::kNone>{});
}

// Where one output's weights and bias lie in the flat buffer. Padding has neither.
struct OutputParameters {
  int weights = OutputGroup::kNone, bias = OutputGroup::kNone;
  bool is_constant = false;

  __device__ __forceinline__ OutputParameters(const FusedLayer& layer, int output) {
    for (int g = 0; g < layer.group_count; ++g) {
      const OutputGroup& group = layer.groups[g];
      const int index = output - group.first;
      if (index < 0 || index >= group.count) continue;
      if (group.weights != OutputGroup::kNone) weights = group.weights + index * layer.inputs;
      bias = group.biases + index;
      is_constant = group.is_constant;
    }
  }
};

// Copies the layer's parameters into shared memory. A warp takes an output, and reads its weights
// side by side.
__device__ __forceinline__ void load_layer(const FusedLayer& layer,
                                           const float* __restrict__ parameters,
                                           const float* __restrict__ constants, float* weights) {
  constexpr int kWarp = 32;
  const int lane = threadIdx.x % kWarp;
  for (int output = threadIdx.x / kWarp; output < layer.padded_outputs; output += kBlock / kWarp) {
    const OutputParameters source(layer, output);
    for (int input = lane; input < layer.padded_inputs; input += kWarp) {
      const bool exists = source.weights != OutputGroup::kNone && input < layer.inputs;
      weights[layer.weights_at + output * layer.padded_inputs + input] =
          exists ? parameters[source.weights + input] : 0.0f;
    }
  }
  for (int output = threadIdx.x; output < layer.padded_outputs; output += kBlock) {
    const OutputParameters source(layer, output);
    const float* biases = source.is_constant ? constants : parameters;
    weights[layer.biases_at() + output] =
        source.bias == OutputGroup::kNone ? 0.0f : biases[source.bias];
  }
}

// A thread takes `Outputs` outputs of 4 samples.
template <int Outputs>
__device__ __forceinline__ void forward_patches(const FusedLayer& layer, const float* weights,
                                                int sample_quads, float* tile) {
  const int inputs = layer.padded_inputs, patches = layer.padded_outputs / Outputs * sample_quads;
  for (int patch = threadIdx.x; patch < patches; patch += kBlock) {
    const int output = patch / sample_quads * Outputs, sample = patch % sample_quads * 4;
    const float* w = weights + layer.weights_at + output * inputs;
    const float* x = tile + layer.inputs_at * kTilePitch + sample;
    Quad y[Outputs];
#pragma unroll
    for (int o = 0; o < Outputs; ++o) {
      const float bias = weights[layer.biases_at() + output + o];
      y[o] = {{bias, bias, bias, bias}};
    }
#pragma unroll 2
    for (int input = 0; input < inputs; input += 4) {
      Quad w_quads[Outputs];
#pragma unroll
      for (int o = 0; o < Outputs; ++o) w_quads[o] = load_quad(w + o * inputs + input);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Quad x_quad = load_quad(x + (input + i) * kTilePitch);
#pragma unroll
        for (int o = 0; o < Outputs; ++o) {
#pragma unroll
          for (int s = 0; s < 4; ++s) multiply_add(w_quads[o].at[i], x_quad.at[s], y[o].at[s]);
        }
      }
    }
    with_activation(layer.activation, [&](auto kind) {
#pragma unroll
      for (int o = 0; o < Outputs; ++o) {
#pragma unroll
        for (float& value : y[o].at) value = math::activate<decltype(kind)::value>(value);
      }
    });
#pragma unroll
    for (int o = 0; o < Outputs; ++o) {
      store_quad(tile + (layer.outputs_at() + output + o) * kTilePitch + sample, y[o]);
    }
  }
}

// y = activation(W x + b), for the tile's first 4 * sample_quads samples.
__device__ __forceinline__ void dense_forward(const FusedLayer& layer, const float* weights,
                                              int sample_quads, float* tile) {
  if (layer.padded_outputs * sample_quads > kBlock) {
    forward_patches<4>(layer, weights, sample_quads, tile);
  } else {
    forward_patches<1>(layer, weights, sample_quads, tile);
  }
}

// A block's share of the gradient, in global memory. One thread owns each entry, so there is no
// need for atomics.
struct PartialGradient {
  float* entries;
  bool is_first_tile;

  __device__ __forceinline__ float so_far(int index) const {
    return is_first_tile ? 0.0f : entries[index];
  }
};

// A thread takes `Size` outputs by `Size` inputs. Its inputs are spread out, so that neighbouring
// threads read different banks and write neighbouring entries.
template <int Size>
__device__ __forceinline__ void weight_gradient_patches(const FusedLayer& layer, const float* x,
                                                        const float* d_y,
                                                        PartialGradient gradient) {
  const int input_stride = layer.padded_inputs / Size,
            patches = layer.padded_outputs / Size * input_stride;
  for (int patch = threadIdx.x; patch < patches; patch += kBlock) {
    const int output = patch / input_stride * Size, input = patch % input_stride;
    const auto each_weight = [&](auto visit) {
#pragma unroll
      for (int o = 0; o < Size; ++o) {
        const int first = OutputParameters(layer, output + o).weights;
#pragma unroll
        for (int i = 0; i < Size; ++i) {
          const int column = input + i * input_stride;
          if (first != OutputGroup::kNone && column < layer.inputs) visit(o, i, first + column);
        }
      }
    };
    float sums[Size][Size] = {};
    each_weight([&](int o, int i, int index) { sums[o][i] = gradient.so_far(index); });
#pragma unroll 2
    for (int sample = 0; sample < kTileSamples; sample += 4) {
      Quad d_quads[Size];
#pragma unroll
      for (int o = 0; o < Size; ++o)
        d_quads[o] = load_quad(d_y + (output + o) * kTilePitch + sample);
#pragma unroll
      for (int i = 0; i < Size; ++i) {
        const Quad x_quad = load_quad(x + (input + i * input_stride) * kTilePitch + sample);
#pragma unroll
        for (int s = 0; s < 4; ++s) {
#pragma unroll
          for (int o = 0; o < Size; ++o) multiply_add(d_quads[o].at[s], x_quad.at[s], sums[o][i]);
        }
      }
    }
    each_weight([&](int o, int i, int index) { gradient.entries[index] = sums[o][i]; });
  }
}

// dW += d_y x^T and db += d_y 1, where d_y is the gradient before the activation.
__device__ __forceinline__ void dense_parameter_gradients(const FusedLayer& layer,
                                                          const float* tile, const float* d_y,
                                                          PartialGradient gradient) {
  const float* x = tile + layer.inputs_at * kTilePitch;
  if (layer.padded_outputs * layer.padded_inputs > 2 * kBlock) {
    weight_gradient_patches<4>(layer, x, d_y, gradient);
  } else {
    weight_gradient_patches<1>(layer, x, d_y, gradient);
  }
  for (int output = threadIdx.x; output < layer.padded_outputs; output += kBlock) {
    const OutputParameters target(layer, output);
    if (target.bias == OutputGroup::kNone || target.is_constant) continue;
    float sum = gradient.so_far(target.bias);
    for (int sample = 0; sample < kTileSamples; sample += 4) {
      const Quad d = load_quad(d_y + output * kTilePitch + sample);
      sum += (d.at[0] + d.at[1]) + (d.at[2] + d.at[3]);
    }
    gradient.entries[target.bias] = sum;
  }
}

// Overwrites the layer's inputs x with W^T d_y, carried back through the activation that made x.
__device__ __forceinline__ void dense_input_gradients(const FusedLayer& layer,
                                                      Activation input_activation,
                                                      const float* weights, const float* d_y,
                                                      float* tile) {
  constexpr int kSampleQuads = kTileSamples / 4;
  const int inputs = layer.padded_inputs;
  for (int patch = threadIdx.x; patch < inputs / 4 * kSampleQuads; patch += kBlock) {
    const int input = patch / kSampleQuads * 4, sample = patch % kSampleQuads * 4;
    const float* w = weights + layer.weights_at + input;
    Quad d_x[4] = {};
#pragma unroll 4
    for (int output = 0; output < layer.padded_outputs; ++output) {
      const Quad w_quad = load_quad(w + output * inputs);
      const Quad d_quad = load_quad(d_y + output * kTilePitch + sample);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int s = 0; s < 4; ++s) multiply_add(w_quad.at[i], d_quad.at[s], d_x[i].at[s]);
      }
    }
    float* x = tile + (layer.inputs_at + input) * kTilePitch + sample;
    with_activation(input_activation, [&](auto kind) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Quad quad = load_quad(x + i * kTilePitch);
#pragma unroll
        for (int s = 0; s < 4; ++s) {
          quad.at[s] = math::activation_gradient<decltype(kind)::value>(quad.at[s], d_x[i].at[s]);
        }
        store_quad(x + i * kTilePitch, quad);
      }
    });
  }
}

}  // namespace fastrl::cuda
