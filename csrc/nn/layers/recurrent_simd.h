// An LSTM or a GRU, for one step of a tile or unrolled over sequences. Only the product with the
// last output is done step by step. Every other product takes all of a block's samples at once.
#pragma once

#include <algorithm>

#include "nn/layers/elementwise_simd.h"
#include "nn/layers/packed_simd.h"

namespace fastrl::FASTRL_ISA {

// Calls body(an empty step of the cell's type).
template <class Body>
FASTRL_INLINE void with_cell(Cell kind, const Body& body) {
  if (kind == Cell::kLstm) {
    body(math::LstmStep<Floats>{});
  } else {
    body(math::GruStep<Floats>{});
  }
}

// A step's fields are all vectors, and its gates come first. In memory they are `stride` apart.
template <class Step>
FASTRL_INLINE Step load_step(const float* source, Index stride,
                             int count = sizeof(Step) / sizeof(Floats)) {
  Floats fields[sizeof(Step) / sizeof(Floats)]{};
  for (int field = 0; field < count; ++field) fields[field] = load(source + field * stride);
  return load_as<Step>(fields);
}

template <class Step>
FASTRL_INLINE void store_step(float* target, Index stride, const Step& step) {
  Floats fields[sizeof(Step) / sizeof(Floats)];
  std::memcpy(fields, &step, sizeof(Step));
  for (unsigned field = 0; field < sizeof(Step) / sizeof(Floats); ++field) {
    store(target + field * stride, fields[field]);
  }
}

// Advances the hidden states in `state`, a tile. `gates` is a tile of scratch memory.
inline void recurrent_step(const RecurrentCell& cell, Index count, const float* x, float* state,
                           float* gates) {
  const Index size = cell.size, gate_stride = size * kTileStride;
  const GateOrder of_x = input_gates(cell.kind), of_h = hidden_gates(cell.kind);
  const auto project = [&](const float* weights, const float* bias, Index width,
                           const float* source, int block, int gate, bool add) {
    multiply({width, weights + block * size * width, width, 1, source, kTileStride,
              gates + gate * gate_stride, kTileStride, bias + block * size, add},
             size, ceil_div(count, kLanes));
  };
  const RecurrentWeights& w = cell.weights;
  for (int block = 0; block < of_x.count; ++block) {
    project(w.input, w.input_bias, cell.inputs, x, block, of_x.gate(block), false);
  }
  for (int block = 0; block < of_h.count; ++block) {
    const int gate = of_h.first + of_h.gate(block);
    project(w.hidden, w.hidden_bias, size, state, block, gate, gate < of_x.count);
  }
  float* const carries = state + cell.carry_in_state() * kTileStride;
  with_cell(cell.kind, [=](auto empty) {
    each_vector(size, count, [=](Index at) {
      Floats carry = load(carries + at);
      const Floats h = load_step<decltype(empty)>(gates + at, gate_stride, kGates).forward(carry);
      store(carries + at, carry);
      store(state + at, h);
    });
  });
}

// A row for each sample of a block, in time-major order.
struct SampleRows {
  float* data;
  Index stride;

  FASTRL_INLINE float* operator[](Index place) const { return data + place * stride; }
};

// What each sample saves: its input, the output and the carry before it, and its gates. Their
// gradients or tangents have the same layout.
struct StepRows {
  SampleRows x, h, carry, gates;

  FASTRL_INLINE StepRows(const Unrolled& u, float* memory)
      : x{memory, Unrolled::stride(u.cell.inputs)},
        h{x[u.count], Unrolled::stride(u.cell.size)},
        carry{h[u.count], h.stride},
        gates{carry[u.count], Unrolled::gates_stride(u.cell.size)} {}
};

class Unroller {
 public:
  explicit Unroller(const Unrolled& unrolled)
      : u_(unrolled),
        cell_(u_.cell),
        size_(cell_.size),
        padded_(round_up(size_, kLanes)),
        of_x_(input_gates(cell_.kind)),
        of_h_(hidden_gates(cell_.kind)),
        saved_(u_, u_.saved),
        spare_(u_, u_.scratch + Unrolled::packed_size(cell_.inputs, size_)),
        spare_tile_(spare_.gates[u_.count]) {}

  void forward(const float* x, const float* states, Index row_size, Rows rows, const Index* firsts,
               float* y) const {
    from_tiles(x, cell_.inputs, saved_.x);
    start_gates(cell_.weights, saved_.gates);
    add_input_product(cell_.weights.input, saved_.x, saved_.gates);
    for (Index sequence = 0; sequence < samples_in(0); ++sequence) {
      const float* state = states + rows[firsts[sequence]] * row_size;
      copy_units(state, saved_.h[sequence]);
      copy_units(state + cell_.carry_in_state(), saved_.carry[sequence]);
    }
    const Packed hidden = pack_transposed(cell_.weights.hidden, of_h_, size_, size_, u_.scratch);
    const SampleRows outputs = spare_.h;
    for (Index step = 0; step < u_.steps; ++step) {
      const Index first = u_.step_starts[step], count = samples_in(step);
      const Index continuing = step + 1 < u_.steps ? samples_in(step + 1) : 0;
      add_hidden_product(saved_.h[first], count, hidden, saved_.gates[first], step % 2);
      each_unit(count, [&](auto empty, Index sequence, Index unit) {
        const Index place = first + sequence;
        auto gates = load_step<decltype(empty)>(saved_.gates[place] + unit, padded_, kGates);
        Floats carry = load(saved_.carry[place] + unit);
        const Floats h = gates.forward(carry);
        store_step(saved_.gates[place] + unit, padded_, gates);
        store(outputs[place] + unit, h);
        if (sequence >= continuing) return;
        store(saved_.h[place + count] + unit, h);
        store(saved_.carry[place + count] + unit, carry);
      });
    }
    to_tiles(outputs, size_, y, false);
  }

  void backward(const UnrolledGradients& g) const {
    // `d.h` is the gradient of each sample's own output, and `d.carry` has a row for each sequence.
    const StepRows& d = spare_;
    from_tiles(g.d_y, size_, d.h);
    std::fill_n(d.carry[0], samples_in(0) * d.carry.stride, 0.0f);
    const Packed hidden = pack(cell_.weights.hidden, of_h_, size_, size_, u_.scratch);
    for (Index step = u_.steps - 1; step >= 0; --step) {
      const Index first = u_.step_starts[step], count = samples_in(step);
      each_unit(count, [&](auto empty, Index sequence, Index unit) {
        const Index place = first + sequence;
        Floats d_carry = load(d.carry[sequence] + unit), d_gates[kGates];
        load_step<decltype(empty)>(saved_.gates[place] + unit, padded_)
            .backward(load(saved_.carry[place] + unit), load(d.h[place] + unit), d_carry, d_gates);
        store(d.carry[sequence] + unit, d_carry);
        for (int gate = 0; gate < kGates; ++gate) {
          store(d.gates[place] + gate * padded_ + unit, d_gates[gate]);
        }
      });
      if (step == 0) break;
      add_product(d.gates[first] + of_h_.first * padded_, d.gates.stride, count, hidden,
                  d.h[u_.step_starts[step - 1]], d.h.stride, step % 2);
    }
    if (g.d_input) {
      weight_gradient(of_x_, saved_.x, cell_.inputs, g.d_input, g.add_to_parameters);
      weight_gradient(of_h_, saved_.h, size_, g.d_hidden, g.add_to_parameters);
      bias_gradients(g);
    }
    if (!g.d_x) return;
    std::fill_n(d.x[0], u_.count * d.x.stride, 0.0f);
    add_product(d.gates[0], d.gates.stride, u_.count,
                pack(cell_.weights.input, of_x_, size_, cell_.inputs, u_.scratch), d.x[0],
                d.x.stride);
    to_tiles(d.x, cell_.inputs, g.d_x, g.add_to_x);
  }

  void tangent(const RecurrentWeights& direction, const float* d_x, float* d_y) const {
    const StepRows& d = spare_;
    start_gates(direction, d.gates);
    add_input_product(direction.input, saved_.x, d.gates);
    if (d_x) {
      from_tiles(d_x, cell_.inputs, d.x);
      add_input_product(cell_.weights.input, d.x, d.gates);
    }
    add_hidden_product(saved_.h[0], u_.count,
                       pack_transposed(direction.hidden, of_h_, size_, size_, u_.scratch),
                       d.gates[0], false);
    std::fill_n(d.carry[0], samples_in(0) * d.carry.stride, 0.0f);
    const Packed hidden = pack_transposed(cell_.weights.hidden, of_h_, size_, size_, u_.scratch);
    for (Index step = 0; step < u_.steps; ++step) {
      const Index first = u_.step_starts[step], count = samples_in(step);
      if (step > 0) {
        add_hidden_product(d.h[u_.step_starts[step - 1]], count, hidden, d.gates[first], step % 2);
      }
      each_unit(count, [&](auto empty, Index sequence, Index unit) {
        const Index place = first + sequence;
        Floats d_carry = load(d.carry[sequence] + unit), d_gates[kGates];
        for (int gate = 0; gate < kGates; ++gate) {
          d_gates[gate] = load(d.gates[place] + gate * padded_ + unit);
        }
        const auto gates = load_step<decltype(empty)>(saved_.gates[place] + unit, padded_);
        store(d.h[place] + unit, gates.tangent(load(saved_.carry[place] + unit), d_gates, d_carry));
        store(d.carry[sequence] + unit, d_carry);
      });
    }
    to_tiles(d.h, size_, d_y, false);
  }

 private:
  Index samples_in(Index step) const { return u_.step_starts[step + 1] - u_.step_starts[step]; }

  // Calls body(an empty step, sequence, unit) for each vector of units of the first sequences.
  template <class Body>
  FASTRL_INLINE void each_unit(Index sequences, const Body& body) const {
    with_cell(cell_.kind, [&](auto empty) __attribute__((flatten)) {
      for (Index sequence = 0; sequence < sequences; ++sequence) {
        for (Index unit = 0; unit < padded_; unit += kLanes) body(empty, sequence, unit);
      }
    });
  }

  void copy_units(const float* source, float* target) const {
    std::fill(std::copy_n(source, size_, target), target + padded_, 0.0f);
  }

  // Transposes tiles into rows, and pads those with zeros to whole vectors.
  void from_tiles(const float* tiles, Index width, SampleRows rows) const {
    for (Index place = 0; width % kLanes && place < u_.count; ++place) {
      store(rows[place] + width / kLanes * kLanes, Floats{});
    }
    for (Index first = 0; first < u_.count; first += kTileRows, tiles += u_.tile_size) {
      const Index* places = u_.places + first;
      transpose_out(tiles, width, least(kTileRows, u_.count - first),
                    [=](Index r) { return rows[places[r]]; });
    }
  }

  void to_tiles(SampleRows rows, Index width, float* tiles, bool add) const {
    for (Index first = 0; first < u_.count; first += kTileRows, tiles += u_.tile_size) {
      const Rows places{u_.places, first, least(kTileRows, u_.count - first)};
      rows_to_tile<float>(rows.data, rows.stride, width, places, add ? spare_tile_ : tiles);
      if (add) scale_into_tile(width, places.count, 1, spare_tile_, tiles, true);
    }
  }

  // Sets every sample's gates to the sum of the two biases.
  void start_gates(const RecurrentWeights& w, SampleRows gates) const {
    std::fill_n(gates[0], kGates * padded_, 0.0f);
    for (const auto& [order, bias] : {std::pair{of_x_, w.input_bias}, {of_h_, w.hidden_bias}}) {
      for (int block = 0; block < order.count; ++block) {
        float* target = gates[0] + (order.first + order.gate(block)) * padded_;
        for (Index unit = 0; unit < size_; ++unit) target[unit] += bias[block * size_ + unit];
      }
    }
    for (Index place = 1; place < u_.count; ++place) {
      std::copy_n(gates[0], kGates * padded_, gates[place]);
    }
  }

  void add_input_product(const float* weights, SampleRows x, SampleRows gates) const {
    add_product(x[0], x.stride, u_.count,
                pack_transposed(weights, of_x_, size_, cell_.inputs, u_.scratch), gates[0],
                gates.stride);
  }

  void add_hidden_product(const float* h, Index count, const Packed& weights, float* gates,
                          bool backwards) const {
    add_product(h, saved_.h.stride, count, weights, gates + of_h_.first * padded_,
                saved_.gates.stride, backwards);
  }

  // d_weights = (the gates' gradients)^T (what the weights multiplied), summed over the samples.
  void weight_gradient(GateOrder order, SampleRows read, Index width, float* d_weights,
                       bool add) const {
    constexpr Index kSamplesAtOnce = 128;
    const Index whole = width / kLanes * kLanes, stride = spare_.gates.stride;
    for (int block = 0; block < order.count; ++block) {
      const float* d_gate = spare_.gates[0] + (order.first + order.gate(block)) * padded_;
      float* const target = d_weights + block * size_ * width;
      for (Index first = 0; first < u_.count; first += kSamplesAtOnce) {
        multiply({least(kSamplesAtOnce, u_.count - first), d_gate + first * stride, 1, stride,
                  read[first], read.stride, target, width, nullptr, add || first > 0},
                 size_, whole / kLanes);
      }
      // The last columns do not fill a vector, so they are computed with the units along the lanes.
      multiply({u_.count, read[0] + whole, 1, read.stride, d_gate, stride, spare_tile_, padded_,
                nullptr, false},
               width - whole, padded_ / kLanes);
      for (Index column = whole; column < width; ++column) {
        for (Index unit = 0; unit < size_; ++unit) {
          float& entry = target[unit * width + column];
          entry = spare_tile_[(column - whole) * padded_ + unit] + (add ? entry : 0.0f);
        }
      }
    }
  }

  void bias_gradients(const UnrolledGradients& g) const {
    float* const sums = spare_tile_;
    std::fill_n(sums, kGates * padded_, 0.0f);
    for (Index place = 0; place < u_.count; ++place) {
      const float* d_gates = spare_.gates[place];
      for (Index at = 0; at < kGates * padded_; at += kLanes) {
        store(sums + at, load(sums + at) + load(d_gates + at));
      }
    }
    for (const auto& [order, d_bias] :
         {std::pair{of_x_, g.d_input_bias}, {of_h_, g.d_hidden_bias}}) {
      for (int block = 0; block < order.count; ++block) {
        const float* of_gate = sums + (order.first + order.gate(block)) * padded_;
        for (Index unit = 0; unit < size_; ++unit) {
          float& entry = d_bias[block * size_ + unit];
          entry = of_gate[unit] + (g.add_to_parameters ? entry : 0.0f);
        }
      }
    }
  }

  const Unrolled u_;
  const RecurrentCell cell_;
  const Index size_, padded_;
  const GateOrder of_x_, of_h_;
  const StepRows saved_, spare_;
  float* const spare_tile_;
};

inline void recurrent_forward(const Unrolled& layer, const float* x, const float* states,
                              Index row_size, Rows rows, const Index* firsts, float* y) {
  Unroller(layer).forward(x, states, row_size, rows, firsts, y);
}

inline void recurrent_backward(const Unrolled& layer, const UnrolledGradients& gradients) {
  Unroller(layer).backward(gradients);
}

inline void recurrent_tangent(const Unrolled& layer, const RecurrentWeights& direction,
                              const float* d_x, float* d_y) {
  Unroller(layer).tangent(direction, d_x, d_y);
}

}  // namespace fastrl::FASTRL_ISA
