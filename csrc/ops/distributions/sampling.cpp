#include "ops/distributions/sampling.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/aligned_buffer.h"
#include "core/kernels.h"
#include "core/rng.h"
#include "core/threads.h"

namespace fastrl {
namespace {

constexpr Index kRowsPerTask = 8 * kTileRows;

}  // namespace

void draw_normals(std::uint64_t key, std::uint64_t step, float* draws, Index size) {
  constexpr Index kPerStream = 4, kPerTile = kPerStream * kTileRows;
  const Kernels& simd = kernels();
  alignas(64) float tile[kPerStream * kTileStride], flat[kPerTile];
  for (Index first = 0; first < size; first += kPerTile) {
    const Index count = least(kPerTile, size - first), streams = ceil_div(count, kPerStream);
    simd.draw_tile({key, std::uint32_t(first / kPerStream)}, step, streams, kPerStream, tile);
    simd.f32.tile_to_rows(tile, kPerStream, streams, flat, kPerStream);
    std::copy_n(flat, count, draws + first);
  }
}

bool sample_actions(const PolicyOutputs& outputs, Rows range, Noise noise, std::uint64_t step,
                    const SampledActions& sampled, int threads) {
  const Kernels& simd = kernels();
  const ActionParts& parts = outputs.parts;
  const Index size = parts.outputs(), dims = parts.dims, entries = parts.entries();
  parallel_for(ceil_div(range.count, kRowsPerTask), threads, [&](Index task) {
    thread_local AlignedBuffer<float> memory;
    float* next = memory.reserve((5 * size + 1) * kTileStride);
    const auto tile = [&](Index width) { return std::exchange(next, next + width * kTileStride); };
    float *policy = tile(size), *log_std = tile(size), *draws = tile(size),
          *scratch = tile(2 * size);
    float* log_probs = tile(1);

    const Rows share = range.slice(task * kRowsPerTask, kRowsPerTask);
    for (Index start = 0; start < share.count; start += kTileRows) {
      const Rows rows = share.slice(start, kTileRows);
      simd.f32.rows_to_tile(outputs.policy, size, size, rows, policy);
      if (dims) simd.f32.rows_to_tile(outputs.log_std, dims, dims, rows, log_std);
      for (Index part = 0; part < parts.segments + (dims > 0); ++part) {
        float* const of_part = draws + part * kTileStride;
        const Index normals = part < parts.segments ? 0 : dims;
        if (normals && outputs.normals) {
          simd.f32.rows_to_tile(outputs.normals, dims, dims, rows, of_part);
        } else {
          const Noise of_rows{noise.key + part, noise.first_stream + std::uint32_t(rows.first)};
          simd.draw_tile(of_rows, step, rows.count, normals, of_part);
        }
      }
      simd.sample_tile(parts, policy, log_std, rows.count, draws, log_probs, scratch);
      std::copy_n(log_probs, rows.count, sampled.log_probs + rows.first);
      if (sampled.actions) {
        simd.f32.tile_to_rows(draws, entries, rows.count, sampled.actions + rows.first * entries,
                              entries);
      } else {
        for (Index r = 0; r < rows.count; ++r) sampled.classes[rows[r]] = Index(draws[r]);
      }
    }
  });
  const float* first = sampled.log_probs + range.first;
  return std::all_of(first, first + range.count,
                     [](float log_prob) { return std::isfinite(log_prob); });
}

}  // namespace fastrl
