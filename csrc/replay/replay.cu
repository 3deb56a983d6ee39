// Drawing from replay memory: a thread for each transition, and then one for each word of a copy.
#include "core/launch.cuh"
#include "replay/replay_cuda.h"

namespace fastrl::cuda {
namespace {

FASTRL_KERNEL(kBlock) pick_transitions(const replay::Ring ring, const replay::Draw draw) {
  for (Index at = first_index(); at < draw.length * draw.batch; at += grid_size()) {
    replay::pick(ring, draw, at);
  }
}

template <class Word>
FASTRL_KERNEL(kBlock) copy_transitions(const replay::Draw draw, const replay::Copy copy) {
  const Index width = copy.row_bytes / Index(sizeof(Word));
  for (Index at = first_index(); at < draw.length * draw.batch * width; at += grid_size()) {
    const Index row = at / width, word = at % width;
    reinterpret_cast<Word*>(copy.target + row * copy.target_stride)[word] =
        reinterpret_cast<const Word*>(copy.source(draw, row))[word];
  }
}

template <class Word>
void launch_copy(const replay::Draw& draw, const replay::Copy& copy, Stream stream) {
  const Index words = draw.length * draw.batch * (copy.row_bytes / Index(sizeof(Word)));
  launch("copy_transitions", copy_transitions<Word>, blocks_for(words), kBlock, stream, draw, copy);
}

}  // namespace

void sample_replay(const replay::Ring& ring, const replay::Draw& draw,
                   const std::vector<replay::Copy>& copies, Stream stream) {
  const Index blocks = blocks_for(draw.length * draw.batch);
  launch("pick_transitions", pick_transitions, blocks, kBlock, stream, ring, draw);
  for (const replay::Copy& copy : copies) {
    const auto bits = std::uintptr_t(copy.table) | std::uintptr_t(copy.pool) |
                      std::uintptr_t(copy.target) | copy.row_bytes | copy.target_stride;
    if (bits % sizeof(std::uint32_t) == 0) {
      launch_copy<std::uint32_t>(draw, copy, stream);
    } else {
      launch_copy<std::uint8_t>(draw, copy, stream);
    }
  }
}

}  // namespace fastrl::cuda
