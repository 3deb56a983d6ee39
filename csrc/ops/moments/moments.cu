// Running moments, in double precision: blocks measure parts of the rows, which are then pooled in
// order.
#include <cmath>

#include "core/launch.cuh"
#include "ops/moments/moments_cuda.h"

namespace fastrl::cuda {
namespace {

constexpr Index kFewestRowsPerThread = 8, kEnoughBlocks = 1024;

// A block takes `lanes` neighbouring columns of one part of the rows.
struct Split {
  int lanes;
  Index column_blocks, parts;

  Split(Index rows, Index width)
      : lanes(power_of_two(width, kBlock)), column_blocks(ceil_div(width, lanes)) {
    const Index wanted = ceil_div(rows, kFewestRowsPerThread * (kBlock / lanes));
    parts = least(least(wanted, kMostParts), ceil_div(kEnoughBlocks, column_blocks));
  }
};

struct Pool {
  __device__ math::Spread operator()(const math::Spread& a, const math::Spread& b) const {
    return math::pooled(a, b);
  }
};

// One member's share of the scratch.
struct Scratch {
  double* seen;  // A copy of the count, which pool_columns reads while it writes the original.
  math::Spread* parts;

  static __host__ __device__ Index size(Index parts, Index width) {
    return 1 + parts * width * Index(sizeof(math::Spread) / sizeof(double));
  }
  __device__ Scratch(double* memory, Index member, Index part_count, Index width)
      : seen(memory + member * size(part_count, width)),
        parts(reinterpret_cast<math::Spread*>(seen + 1)) {}
};

template <class T>
FASTRL_KERNEL(kBlock)
measure_columns(const Moments moments, const T* const tables, const Index table_rows,
                const Rows rows, const Split split, double* const memory) {
  const Index blocks_per_member = split.parts * split.column_blocks, width = moments.width;
  const Index member = blockIdx.x / blocks_per_member, block = blockIdx.x % blocks_per_member;
  const T* table = tables + member * table_rows * width;
  const Scratch scratch(memory, member, split.parts, width);

  const int thread = threadIdx.x, height = kBlock / split.lanes;
  const Index part = block / split.column_blocks;
  const Index column = block % split.column_blocks * split.lanes + thread % split.lanes;
  math::Spread own{};
  for (Index r = part * height + thread / split.lanes; column < width && r < rows.count;
       r += split.parts * height) {
    const Index row = rows[r];
    const double value = row >= 0 && row < table_rows ? double(table[row * width + column]) : NAN;
    own = math::pooled(own, {1, value, 0});
  }
  own = merged_over_block(own, Pool{}, split.lanes);
  if (thread < split.lanes && column < width) scratch.parts[part * width + column] = own;
  if (block == 0 && thread == 0) *scratch.seen = moments.count[member];
}

FASTRL_KERNEL(kBlock)
pool_columns(const Index members, const Moments moments, const Index part_count,
             double* const memory) {
  const Index width = moments.width;
  for (Index at = first_index(); at < members * width; at += grid_size()) {
    const Index member = at / width, column = at % width;
    const Scratch scratch(memory, member, part_count, width);
    math::Spread added{};
    for (Index part = 0; part < part_count; ++part) {
      added = math::pooled(added, scratch.parts[part * width + column]);
    }
    if (is_finite(added.mean) && is_finite(added.squares)) {
      math::add_to_column(moments, at, *scratch.seen, added);
    }
    if (column == 0) moments.count[member] = *scratch.seen + added.weight;
  }
}

FASTRL_KERNEL(kBlock)
derive_scaling(const InputStandardization inputs) {
  for (Index i = first_index(); i < inputs.size; i += grid_size()) {
    const double std = std::sqrt(inputs.variance[i] + math::kVarianceEpsilon);
    inputs.shift[i] = inputs.chosen[i] ? float(inputs.mean[i]) : 0.0f;
    inputs.scale[i] = inputs.chosen[i] ? float(1 / std) : 1.0f;
  }
}

}  // namespace

Index moments_scratch_size(Index rows, Index width) {
  return Scratch::size(Split(rows, width).parts, width);
}

template <class T>
void update_moments(Index members, const Moments& moments, const T* tables, Index table_rows,
                    Rows rows, double* scratch, Stream stream) {
  if (rows.count == 0) return;
  const Split split(rows.count, moments.width);
  launch("measure_columns", measure_columns<T>, members * split.parts * split.column_blocks, kBlock,
         stream, moments, tables, table_rows, rows, split, scratch);
  launch("pool_columns", pool_columns, blocks_for(members * moments.width), kBlock, stream, members,
         moments, split.parts, scratch);
}

template void update_moments(Index, const Moments&, const float*, Index, Rows, double*, Stream);
template void update_moments(Index, const Moments&, const double*, Index, Rows, double*, Stream);

void refresh_scaling(const InputStandardization& inputs, Stream stream) {
  launch("derive_scaling", derive_scaling, blocks_for(inputs.size), kBlock, stream, inputs);
}

}  // namespace fastrl::cuda
