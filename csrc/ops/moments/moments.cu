// Running moments, in double precision: blocks measure parts of the rows, which are then pooled in
// order.
#include "core/launch.cuh"
#include "ops/moments/moments_cuda.h"

namespace fastrl::cuda {
namespace {

constexpr Index kFewestRowsPerThread = 8, kEnoughBlocks = 1024;

// A block takes `lanes` neighbouring columns of one part of the rows.
struct Cut {
  int lanes;
  Index column_blocks, parts;

  Cut(Index rows, Index width)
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

template <class T>
FASTRL_KERNEL(kBlock) measure_columns(const Moments moments, const T* const table, const Index table_rows,
                     const Rows rows, const Cut cut, double* const seen,
                     math::Spread* const parts) {
  const int thread = threadIdx.x, height = kBlock / cut.lanes;
  const Index part = blockIdx.x / cut.column_blocks, width = moments.width;
  const Index column = blockIdx.x % cut.column_blocks * cut.lanes + thread % cut.lanes;
  math::Spread own{};
  for (Index r = part * height + thread / cut.lanes; column < width && r < rows.count;
       r += cut.parts * height) {
    const Index row = rows[r];
    const double value = row >= 0 && row < table_rows ? double(table[row * width + column]) : NAN;
    own = math::pooled(own, {1, value, 0});
  }
  own = merged_over_block(own, Pool{}, cut.lanes);
  if (thread < cut.lanes && column < width) parts[part * width + column] = own;
  // The next kernel reads this copy while it writes the count.
  if (first_index() == 0) *seen = *moments.count;
}

FASTRL_KERNEL(kBlock) pool_columns(const Moments moments, const Index part_count, const double* const seen,
                  const math::Spread* const parts) {
  for (Index column = first_index(); column < moments.width; column += grid_size()) {
    math::Spread added{};
    for (Index part = 0; part < part_count; ++part) {
      added = math::pooled(added, parts[part * moments.width + column]);
    }
    if (is_finite(added.mean) && is_finite(added.squares)) {
      math::add_to_column(moments, column, *seen, added);
    }
    if (column == 0) *moments.count = *seen + added.weight;
  }
}

}  // namespace

Index moments_scratch_size(Index rows, Index width) {
  return 1 + Cut(rows, width).parts * width * Index(sizeof(math::Spread) / sizeof(double));
}

template <class T>
void update_moments(const Moments& moments, const T* table, Index table_rows, Rows rows,
                    double* scratch, Stream stream) {
  if (rows.count == 0) return;
  const Cut cut(rows.count, moments.width);
  math::Spread* parts = reinterpret_cast<math::Spread*>(scratch + 1);
  launch("measure_columns", measure_columns<T>, cut.parts * cut.column_blocks, kBlock, stream,
         moments, table, table_rows, rows, cut, scratch, parts);
  launch("pool_columns", pool_columns, blocks_for(moments.width), kBlock, stream, moments,
         cut.parts, scratch, parts);
}

template void update_moments(const Moments&, const float*, Index, Rows, double*, Stream);
template void update_moments(const Moments&, const double*, Index, Rows, double*, Stream);

}  // namespace fastrl::cuda
