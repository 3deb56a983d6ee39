#pragma once

#include "core/kernels.h"
#include "core/threads.h"

namespace fastrl {

// Discounted sums and GAE on the CPU. Fused: TD error, trace, advantage and return. Threads take
// independent columns, split at whole vectors, so the bits do not depend on the thread count.
template <class T>
void run_scan(const Scan<T>& scan, int threads) {
  if (scan.steps == 0 || scan.width == 0) return;
  constexpr Index kElementsPerThread = 1 << 15, kNarrowestShare = 256;
  threads = int(least(threads, ceil_div(scan.steps * scan.width, kElementsPerThread)));
  const Index share = least(kScanColumns, round_up(ceil_div(scan.width, threads), kNarrowestShare));
  const auto kernel = typed_kernels<T>().scan;
  parallel_for(ceil_div(scan.width, share), threads, [&](Index task) {
    kernel(scan, task * share, least(share, scan.width - task * share));
  });
}

}  // namespace fastrl
