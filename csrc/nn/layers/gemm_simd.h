// C = start + A B, where A is read one broadcast element at a time and so may have any strides.
// All three products of a dense layer take this form on tiles.
#pragma once

#include "core/simd.h"
#include "math/elementary.h"

namespace fastrl::FASTRL_ISA {

// The block of C that is held in registers: 16 of them on SSE and AVX2, 32 on AVX-512 and NEON.
#if FASTRL_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kBlockRows = 6, kBlockVectors = 4;
#elif defined(__FMA__)
constexpr int kBlockRows = 6, kBlockVectors = 2;
#else
constexpr int kBlockRows = 4, kBlockVectors = 2;
#endif

struct Product {
  Index depth;
  const float* a;
  Index a_row_stride, a_depth_stride;
  const float* b;
  Index b_stride;
  float* c;
  Index c_stride;
  const float* row_bias;        // If set, each row of C starts from its entry.
  bool add;                     // Otherwise C starts from itself, or from zero.
  bool rectify = false;         // C ends as max(C, 0).
  const float* gate = nullptr;  // Has C's layout. C is set to zero wherever this is not positive.
};

#define FASTRL_UNROLLED _Pragma("GCC unroll 8")

template <int Height, int Vectors>
FASTRL_INLINE void multiply_block(const Product& p, Index row, Index column) {
  Floats sums[Height][Vectors];
  float* c = p.c + row * p.c_stride + column;
  const Index c_stride = p.c_stride;
  if (p.row_bias) {
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = broadcast(p.row_bias[row + i]);
    }
  } else {
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = Floats{};
    }
  }
  const Index a_row_stride = p.a_row_stride, a_depth_stride = p.a_depth_stride;
  const Index b_stride = p.b_stride;
  const float *a = p.a + row * a_row_stride, *b = p.b + column;
  for (Index left = p.depth; left > 0; --left, a += a_depth_stride, b += b_stride) {
    Floats b_row[Vectors];
    FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) b_row[j] = load(b + j * kLanes);
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      const Floats a_value = broadcast(a[i * a_row_stride]);
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] += a_value * b_row[j];
    }
  }
  if (p.add) {
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) {
        sums[i][j] += load(c + i * c_stride + j * kLanes);
      }
    }
  }
  if (p.rectify) {
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] =
          math::at_least(sums[i][j], Floats{});
    }
  }
  if (p.gate) {
    const float* gate = p.gate + row * c_stride + column;
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) {
        sums[i][j] = load(gate + i * c_stride + j * kLanes) > 0.0f ? sums[i][j] : Floats{};
      }
    }
  }
  FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
    FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) {
      store(c + i * c_stride + j * kLanes, sums[i][j]);
    }
  }
}

// A block needs eight independent sums to hide the multiply-add's latency.
constexpr int kFewestSums = 8;
constexpr int widest_block(int height) {
  return height * kBlockVectors < kFewestSums ? kFewestSums / height : kBlockVectors;
}

// One strip of rows, across `vectors` vectors of columns, in the widest blocks that fit.
template <int Height, int Vectors = widest_block(Height)>
FASTRL_INLINE void multiply_strip(const Product& p, Index row, Index column, Index vectors) {
  for (; vectors >= Vectors; vectors -= Vectors, column += Vectors * kLanes) {
    multiply_block<Height, Vectors>(p, row, column);
  }
  if constexpr (Vectors > 1) multiply_strip<Height, Vectors / 2>(p, row, column, vectors);
}

template <int Height = kBlockRows>
__attribute__((noinline)) void multiply_rows(const Product& p, Index row, Index rows, Index column,
                                             Index vectors) {
  for (; rows - row >= Height; row += Height) multiply_strip<Height>(p, row, column, vectors);
  if constexpr (Height > 1) {
    if (row < rows) multiply_rows<(Height > 4 ? 4 : Height / 2)>(p, row, rows, column, vectors);
  }
}

// For a batch that fits in one vector, as in a rollout of a few environments. Returns how many rows
// of C it computed.
__attribute__((noinline)) inline Index multiply_one_vector(const Product& p, Index rows) {
  Index row = 0;
  for (; rows - row >= kFewestSums; row += kFewestSums) multiply_block<kFewestSums, 1>(p, row, 0);
  return row;
}

// An odd vector would have a block to itself, too small to hide the latency.
__attribute__((noinline)) inline void multiply_three_vectors(const Product& p, Index rows,
                                                             Index column) {
  Index row = 0;
  for (; rows - row >= 4; row += 4) multiply_block<4, 3>(p, row, column);
  if (row < rows) multiply_rows(p, row, rows, column, 3);
}

// With so few terms to each sum, as in a first or a last layer, setting a block up would take
// longer than its arithmetic. So this goes along one row of C at a time.
template <int Depth>
__attribute__((noinline)) void multiply_shallow(const Product& shared, Index rows, Index vectors) {
  const Product p = shared;
  const auto each_vector = [&](const auto& finish) __attribute__((always_inline)) {
    for (Index row = 0; row < rows; ++row) {
      const Floats start = p.row_bias ? broadcast(p.row_bias[row]) : Floats{};
      Floats a[Depth];
      for (int k = 0; k < Depth; ++k)
        a[k] = broadcast(p.a[row * p.a_row_stride + k * p.a_depth_stride]);
      _Pragma("GCC unroll 4") for (Index column = 0; column < vectors * kLanes; column += kLanes) {
        Floats sum = start;
        for (int k = 0; k < Depth; ++k) sum += a[k] * load(p.b + k * p.b_stride + column);
        const Index at = row * p.c_stride + column;
        store(p.c + at, finish(sum, at));
      }
    }
  };
  if (p.rectify) {
    each_vector([](Floats sum, Index) { return math::at_least(sum, Floats{}); });
  } else if (p.gate) {
    each_vector([&](Floats sum, Index at) { return load(p.gate + at) > 0.0f ? sum : Floats{}; });
  } else {
    each_vector([](Floats sum, Index) { return sum; });
  }
}

// Goes through B in panels of 64 columns, which stay in the first-level cache.
inline void multiply(const Product& p, Index rows, Index vectors) {
  if (vectors == 1) return multiply_rows(p, multiply_one_vector(p, rows), rows, 0, 1);
  if (p.depth >= 1 && p.depth <= 4 && vectors >= 4 && !p.add) {
    static constexpr decltype(&multiply_shallow<1>) by_depth[] = {
        multiply_shallow<1>, multiply_shallow<2>, multiply_shallow<3>, multiply_shallow<4>};
    return by_depth[p.depth - 1](p, rows, vectors);
  }
  if (kBlockRows * kBlockVectors == 12 && vectors % 2 && rows >= 4) {
    vectors -= 3;
    multiply_three_vectors(p, rows, vectors * kLanes);
  }
  constexpr Index panel = 64 / kLanes;
  for (Index first = 0; first < vectors; first += panel) {
    multiply_rows(p, 0, rows, first * kLanes, least(panel, vectors - first));
  }
}

}  // namespace fastrl::FASTRL_ISA
