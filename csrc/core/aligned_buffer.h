#pragma once

#include <memory>
#include <new>

#include "core/common.h"

namespace fastrl {

// Uninitialised scratch memory on a cache-line boundary. It only grows.
template <class T>
class AlignedBuffer {
 public:
  // Growing discards the contents.
  T* reserve(Index size) {
    if (size > capacity_) {
      data_.reset(new (kAlignment) T[size]);
      capacity_ = size;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete[](data, kAlignment); }
  };

  std::unique_ptr<T, Free> data_;
  Index capacity_ = 0;
};

}  // namespace fastrl
