// Discounted sums and GAE. Fused: TD error, trace, advantage and return in one pass.
#pragma once

#include "core/kernels.h"
#include "core/simd.h"
#include "math/elementary.h"
#include "ops/scan/scan_math.h"

namespace fastrl::FASTRL_ISA {

enum class ScanKind { kSum, kSumWithEnds, kSumWithFactors, kGae };

template <class V, class T>
FASTRL_INLINE auto flags_at(const Flag* flags) {
  if constexpr (std::is_same_v<V, T>) {
    return *flags;
  } else {
    return load_flags<T>(flags);
  }
}

// One step of one column (V is T) or of a vector of columns.
template <ScanKind Kind, class V, class T>
FASTRL_INLINE V scan_at(const Scan<T>& s, Index at, V later) {
  const V reward = load_as<V>(s.rewards + at), decay = s.decay - V{};
  V sum;
  if constexpr (Kind == ScanKind::kSum) {
    sum = math::scan_step(reward, decay, false, later);
  } else if constexpr (Kind == ScanKind::kSumWithFactors) {
    sum = math::scan_step(reward, load_as<V>(s.factors + at), false, later);
  } else if constexpr (Kind == ScanKind::kSumWithEnds) {
    sum = math::scan_step(reward, decay, flags_at<V, T>(s.terminated + at) != 0, later);
  } else {
    const auto terminated = flags_at<V, T>(s.terminated + at);
    const auto ended = terminated | flags_at<V, T>(s.truncated + at);
    const V value = load_as<V>(s.values + at), next_value = load_as<V>(s.next_values + at);
    const V error = math::td_error(reward, value, next_value, terminated != 0, s.gamma - V{});
    sum = math::scan_step(error, decay, ended != 0, later);
    store(s.returns + at, sum + value);
  }
  store(s.sums + at, sum);
  return sum;
}

// Walks memory backwards throughout, so that whole rows make one stream per array.
template <ScanKind Kind, class T>
void scan_columns(const Scan<T> s, Index first, Index columns) {
  constexpr Index lanes = kLanesOf<T>;
  const Index last_row = (s.steps - 1) * s.width + first;
  if (columns == 1) {
    T later = 0;
    for (Index at = last_row; at >= 0; at -= s.width) later = scan_at<Kind>(s, at, later);
    return;
  }
  alignas(64) T later[kScanColumns];
  std::memset(later, 0, columns * sizeof(T));
  const Index whole = columns / lanes * lanes;
  for (Index row = last_row; row >= 0; row -= s.width) {
    for (Index c = columns - 1; c >= whole; --c) later[c] = scan_at<Kind>(s, row + c, later[c]);
    for (Index c = whole - lanes; c >= 0; c -= lanes) {
      store(later + c, scan_at<Kind>(s, row + c, load(later + c)));
    }
  }
}

template <class T>
void scan(const Scan<T>& s, Index first, Index columns) {
  if (s.values) return scan_columns<ScanKind::kGae>(s, first, columns);
  if (s.factors) return scan_columns<ScanKind::kSumWithFactors>(s, first, columns);
  if (s.terminated) return scan_columns<ScanKind::kSumWithEnds>(s, first, columns);
  scan_columns<ScanKind::kSum>(s, first, columns);
}

}  // namespace fastrl::FASTRL_ISA
