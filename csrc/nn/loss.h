// What the native network needs of a loss. The network runs each tile forward, hands the outputs to
// the loss, and runs backward from the gradients that the loss has written.
#pragma once

#include <vector>

#include "core/kernels.h"
#include "nn/mlp_spec.h"

namespace fastrl {

struct LossTile {
  const Kernels& simd;
  Index part;  // Tiles of different parts may be visited at the same time, by different threads.
  Rows rows;
  unsigned heads;  // All of the loss's heads, or those of one tower.
  PerHead<float*> outputs, d_outputs;
  float* scratch;       // kLossScratchTiles tiles, each as wide as the widest head.
  bool shared_log_std;  // Every sample has the same log_std.
};
constexpr Index kLossScratchTiles = 2 + kPenaltyScratchTiles;

// A loss on one minibatch.
class Loss {
 public:
  virtual ~Loss() = default;

  // A bit for each head that the loss reads. The network skips the layers of the other heads.
  virtual unsigned heads() const = 0;
  // Whether its terms in the value head are apart from the others. The network may then hand it
  // each tile twice, on different threads: once for the value head, and once for the other heads.
  virtual bool has_separate_value_term() const { return false; }
  // Comes before the first tile. Each of the `parts` keeps its own sums, so that the result does
  // not depend on the number of threads.
  virtual void begin(Rows rows, Index parts) = 0;
  // Writes the gradient of each head that it reads, and adds to the sums of the tile's part.
  virtual void add_tile(const LossTile& tile) = 0;
  // Returns the loss, and then its statistics.
  virtual std::vector<double> finish(Rows rows) = 0;
};

}  // namespace fastrl
