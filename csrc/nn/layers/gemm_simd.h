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

  // The other kinds of product replace these three.
  FASTRL_INLINE Index row(Index i) const { return i; }
  template <class Visit>
  FASTRL_INLINE void each_term(const Visit& visit) const {
    for (Index k = 0; k < depth; ++k) visit(k);
  }
  static FASTRL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return sum + a * b; }
};

// A product that leaves out some rows of A and C, or some terms of each sum. A list names those
// that remain, and the product's number of rows and its depth count only them. A null list keeps
// all.
struct PickedProduct : Product {
  const std::int32_t *rows = nullptr, *terms = nullptr;

  FASTRL_INLINE Index row(Index i) const { return rows ? rows[i] : i; }
  FASTRL_INLINE Index term(Index k) const { return terms ? terms[k] : k; }
  template <class Visit>
  FASTRL_INLINE void each_term(const Visit& visit) const {
    if (!terms) return Product::each_term(visit);
    for (Index k = 0; k < depth; ++k) visit(terms[k]);
  }
};

#define FASTRL_UNROLLED _Pragma("GCC unroll 8")

template <int Height, int Vectors, class P>
FASTRL_INLINE void multiply_block(const P& p, Index first_row, Index column) {
  Floats sums[Height][Vectors];
  const float* a[Height];
  FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
    const Index row = p.row(first_row + i);
    const Floats start = p.row_bias ? broadcast(p.row_bias[row]) : Floats{};
    FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = start;
    a[i] = p.a + row * p.a_row_stride;
  }
  const Index a_depth_stride = p.a_depth_stride, b_stride = p.b_stride, c_stride = p.c_stride;
  const float* const b = p.b + column;
  p.each_term([&](Index k) __attribute__((always_inline)) {
    Floats b_row[Vectors];
    FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) b_row[j] =
        load(b + k * b_stride + j * kLanes);
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      const Floats a_value = broadcast(a[i][k * a_depth_stride]);
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) {
        sums[i][j] = P::multiply_add(a_value, b_row[j], sums[i][j]);
      }
    }
  });

  const auto each_sum = [&](const auto& visit) __attribute__((always_inline)) {
    FASTRL_UNROLLED for (int i = 0; i < Height; ++i) {
      const Index at = p.row(first_row + i) * c_stride + column;
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) visit(sums[i][j], at + j * kLanes);
    }
  };
  float* const c = p.c;
  if (p.add) each_sum([&](Floats& sum, Index at) { sum += load(c + at); });
  if (p.rectify) each_sum([](Floats& sum, Index) { sum = math::at_least(sum, Floats{}); });
  if (const float* gate = p.gate) {
    each_sum([&](Floats& sum, Index at) { sum = load(gate + at) > 0.0f ? sum : Floats{}; });
  }
  each_sum([&](Floats& sum, Index at) { store(c + at, sum); });
}

// A block needs eight independent sums to hide the multiply-add's latency.
constexpr int kFewestSums = 8;
constexpr int widest_block(int height) {
  return height * kBlockVectors < kFewestSums ? kFewestSums / height : kBlockVectors;
}

// One strip of rows, across `vectors` vectors of columns, in the widest blocks that fit.
template <int Height, int Vectors = widest_block(Height), class P>
FASTRL_INLINE void multiply_strip(const P& p, Index row, Index column, Index vectors) {
  for (; vectors >= Vectors; vectors -= Vectors, column += Vectors * kLanes) {
    multiply_block<Height, Vectors>(p, row, column);
  }
  if constexpr (Vectors > 1) multiply_strip<Height, Vectors / 2>(p, row, column, vectors);
}

template <int Height = kBlockRows, class P>
__attribute__((noinline)) void multiply_rows(const P& p, Index row, Index rows, Index column,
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
template <class P>
__attribute__((noinline)) void multiply_three_vectors(const P& p, Index rows, Index column) {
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
template <class P>
void multiply_in_panels(const P& p, Index rows, Index vectors) {
  if (kBlockRows * kBlockVectors == 12 && vectors % 2 && vectors >= 3 && rows >= 4) {
    vectors -= 3;
    multiply_three_vectors(p, rows, vectors * kLanes);
  }
  constexpr Index panel = 64 / kLanes;
  for (Index first = 0; first < vectors; first += panel) {
    multiply_rows(p, 0, rows, first * kLanes, least(panel, vectors - first));
  }
}

inline void multiply(const Product& p, Index rows, Index vectors) {
  if (vectors == 1) return multiply_rows(p, multiply_one_vector(p, rows), rows, 0, 1);
  if (p.depth >= 1 && p.depth <= 4 && vectors >= 4 && !p.add) {
    static constexpr decltype(&multiply_shallow<1>) by_depth[] = {
        multiply_shallow<1>, multiply_shallow<2>, multiply_shallow<3>, multiply_shallow<4>};
    return by_depth[p.depth - 1](p, rows, vectors);
  }
  multiply_in_panels(p, rows, vectors);
}

}  // namespace fastrl::FASTRL_ISA
