// One step of an LSTM's or a GRU's units, with torch's equations, and that step's derivatives.
//
// Both cells have four gates, each the sum of a bias and of products with the input x and with the
// last output h. Both also have a `carry` that reaches the next step directly: an LSTM's c, or a
// GRU's h. A GRU's candidate keeps its two products apart, since its reset gate scales only one.
#pragma once

#include "math/elementary.h"

namespace fastrl {

enum class Cell { kLstm, kGru };
constexpr int kGates = 4;

// Which of the four gates a weight matrix feeds. torch stacks `count` blocks of rows in the matrix.
struct GateOrder {
  int count, first, rotation;

  // The gate of one of those blocks, counted from `first`.
  FASTRL_INLINE int gate(int block) const { return (block + rotation) % count; }
};
FASTRL_INLINE constexpr GateOrder input_gates(Cell cell) {
  return cell == Cell::kLstm ? GateOrder{4, 0, 0} : GateOrder{3, 0, 1};
}
FASTRL_INLINE constexpr GateOrder hidden_gates(Cell cell) {
  return cell == Cell::kLstm ? GateOrder{4, 0, 0} : GateOrder{3, 1, 0};
}

namespace math {

// The sigmoid. This form is faster than the one with exp, and a gate needs only a small absolute
// error.
template <class V>
FASTRL_INLINE V gate(V x) {
  return 0.5f + 0.5f * tanh(0.5f * x);
}

// c' = f c + i g, and h' = o tanh(c').
template <class V>
struct LstmStep {
  V i, f, g, o, tanh_c;

  // Takes the gates before their activations. Returns h', and moves `carry` on.
  FASTRL_INLINE V forward(V& carry) {
    i = gate(i), f = gate(f), g = tanh(g), o = gate(o);
    carry = f * carry + i * g;
    tanh_c = tanh(carry);
    return o * tanh_c;
  }

  // `carry` is the one before the step. This sets `d_gates`, and moves `d_carry` back.
  FASTRL_INLINE void backward(V carry, V d_h, V& d_carry, V* d_gates) const {
    const V d_c = d_carry + d_h * o * (1.0f - tanh_c * tanh_c);
    d_gates[0] = d_c * g * i * (1.0f - i);
    d_gates[1] = d_c * carry * f * (1.0f - f);
    d_gates[2] = d_c * i * (1.0f - g * g);
    d_gates[3] = d_h * tanh_c * o * (1.0f - o);
    d_carry = d_c * f;
  }

  // Returns the tangent of h', and moves `d_carry` on.
  FASTRL_INLINE V tangent(V carry, const V* d_gates, V& d_carry) const {
    d_carry = f * d_carry + d_gates[0] * g * i * (1.0f - i) + d_gates[1] * carry * f * (1.0f - f) +
              d_gates[2] * i * (1.0f - g * g);
    return d_gates[3] * tanh_c * o * (1.0f - o) + d_carry * o * (1.0f - tanh_c * tanh_c);
  }
};

// n = tanh(n_of_x + r n_of_h), and h' = (1 - z) n + z h. Its methods are like the LSTM's.
template <class V>
struct GruStep {
  V n, r, z, n_of_h;

  FASTRL_INLINE V forward(V& carry) {
    r = gate(r), z = gate(z), n = tanh(n + r * n_of_h);
    carry = n + z * (carry - n);
    return carry;
  }

  FASTRL_INLINE void backward(V carry, V d_h, V& d_carry, V* d_gates) const {
    const V total = d_h + d_carry, d_n = total * (1.0f - z) * (1.0f - n * n);
    d_gates[0] = d_n;
    d_gates[1] = d_n * n_of_h * r * (1.0f - r);
    d_gates[2] = total * (carry - n) * z * (1.0f - z);
    d_gates[3] = d_n * r;
    d_carry = total * z;
  }

  FASTRL_INLINE V tangent(V carry, const V* d_gates, V& d_carry) const {
    const V d_n =
        (1.0f - n * n) * (d_gates[0] + d_gates[1] * n_of_h * r * (1.0f - r) + d_gates[3] * r);
    d_carry = (1.0f - z) * d_n + d_gates[2] * (carry - n) * z * (1.0f - z) + z * d_carry;
    return d_carry;
  }
};

}  // namespace math

struct RecurrentWeights {
  const float *input, *hidden, *input_bias, *hidden_bias;
};

struct RecurrentCell {
  Cell kind;
  Index inputs, size;
  RecurrentWeights weights;

  // A hidden state is h, followed in an LSTM by c.
  FASTRL_INLINE Index state_size() const { return kind == Cell::kLstm ? 2 * size : size; }
  FASTRL_INLINE Index carry_in_state() const { return state_size() - size; }
};

// A recurrent layer on a block of sequences. Between its tiles of inputs and outputs, it works on
// rows in time-major order, with the units along the lanes: a step has too few samples for a tile.
struct Unrolled {
  RecurrentCell cell;
  Index count, steps;
  const Index *places, *step_starts;  // See `Sequences`.
  Index tile_size;                    // From one tile of inputs or outputs to the next.
  float *saved, *scratch;

  // The distance between rows of that many floats: whole cache lines, and an odd number of them, so
  // that the rows spread over all of the cache's sets.
  static FASTRL_INLINE constexpr Index stride(Index floats) { return round_up(floats, 16) | 16; }
  // A row holds the gates, and an LSTM's tanh(c).
  static FASTRL_INLINE constexpr Index gates_stride(Index size) {
    return stride((kGates + 1) * round_up(size, 16));
  }
  // Each sample saves its x, the h and the carry before it, and its gates.
  static FASTRL_INLINE constexpr Index saved_floats_per_row(Index inputs, Index size) {
    return stride(inputs) + 2 * stride(size) + gates_stride(size);
  }
  // Enough for any one weight matrix in either orientation, in panels of 64 columns.
  static FASTRL_INLINE constexpr Index packed_size(Index inputs, Index size) {
    return round_up(inputs > size ? inputs : size, 64) * kGates * round_up(size, 16);
  }
};

struct UnrolledGradients {
  const float* d_y;
  float *d_input, *d_hidden, *d_input_bias, *d_hidden_bias;  // Either all or none are null.
  bool add_to_parameters;
  float* d_x;  // May be null.
  bool add_to_x;
};

}  // namespace fastrl
