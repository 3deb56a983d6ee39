// An all-reduce (sum) for the ranks of one machine, through shared memory.
#include <algorithm>
#include <atomic>

#include "bindings/bindings.h"

namespace fastrl {
namespace {

// Two cache lines, since processors fetch them in pairs.
constexpr Index kHeaderBytes = 128;
constexpr int kLooksPerPoll = 256;
using Counter = std::atomic<Index>;
static_assert(Counter::is_always_lock_free, "other processes read it");

// The shared block starts as zeros and has a row for each rank. A row holds the number of arrays
// that the rank has posted, and two slots that receive those arrays alternately. Reusing a slot is
// safe: by then every rank has posted the following array, and so has finished reading this one.
class SharedSum {
 public:
  SharedSum(const py::buffer& block, Index rank, Index ranks)
      : block_(block.request(true)), rank_(rank), ranks_(ranks) {
    require(rank >= 0 && rank < ranks, "there is no rank ", rank, " among ", ranks);
    require(block_.ndim == 1 && block_.strides[0] == 1 && block_.itemsize == 1 &&
                reinterpret_cast<std::uintptr_t>(block_.ptr) % sizeof(Index) == 0,
            "the block must be aligned, contiguous bytes");
    capacity_ = (block_.size / ranks / kHeaderBytes - 1) / 2 * kHeaderBytes;
    require(capacity_ > 0, "the block is too small for ", ranks, " ranks");
  }

  // Returns false, and does nothing, unless the array is a small one of floats or doubles.
  bool post(const py::buffer& array) {
    require(!term_, "the last sum is not finished");
    py::buffer_info term = array.request(true);
    const bool is_real =
        term.item_type_is_equivalent_to<float>() || term.item_type_is_equivalent_to<double>();
    const Index bytes = term.size * term.itemsize;
    if (!is_real || bytes > capacity_ || !PyBuffer_IsContiguous(term.view(), 'C')) return false;
    ++turn_;
    std::copy_n(static_cast<const char*>(term.ptr), bytes, slot(rank_));
    posted(rank_).store(turn_, std::memory_order_release);
    term_ = std::move(term);
    return true;
  }

  // Once every rank has posted, replaces the posted array with the sum and returns true.
  bool poll() {
    require(term_.has_value(), "nothing has been posted");
    for (Index rank = 0, looks = 0; rank < ranks_;) {
      if (posted(rank).load(std::memory_order_acquire) >= turn_) {
        ++rank;
      } else if (++looks == kLooksPerPoll) {
        return false;
      }
    }
    term_->itemsize == sizeof(float) ? add_up<float>() : add_up<double>();
    term_.reset();
    return true;
  }

 private:
  char* row(Index rank) const {
    return static_cast<char*>(block_.ptr) + rank * (kHeaderBytes + 2 * capacity_);
  }
  Counter& posted(Index rank) const { return *reinterpret_cast<Counter*>(row(rank)); }
  char* slot(Index rank) const { return row(rank) + kHeaderBytes + turn_ % 2 * capacity_; }

  // Adds in rank order, so that every rank gets the same bits.
  template <class T>
  void add_up() const {
    T* sum = static_cast<T*>(term_->ptr);
    const Index size = term_->size;
    if (rank_ != 0) std::copy_n(reinterpret_cast<const T*>(slot(0)), size, sum);
    for (Index rank = 1; rank < ranks_; ++rank) {
      std::transform(sum, sum + size, reinterpret_cast<const T*>(slot(rank)), sum, std::plus<T>());
    }
  }

  py::buffer_info block_;
  Index rank_, ranks_, capacity_, turn_ = 0;
  std::optional<py::buffer_info> term_;
};

}  // namespace

void bind_shared_sum(py::module_& module) {
  py::class_<SharedSum>(module, "SharedSum")
      .def(py::init<const py::buffer&, Index, Index>())
      .def("post", &SharedSum::post)
      .def("poll", &SharedSum::poll);
}

}  // namespace fastrl
