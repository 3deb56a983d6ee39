// A torch tensor as the core sees it, through DLPack, so that the core need not link libtorch.
// Every accessor checks what it hands out and names the argument when it refuses.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <vector>

#include "core/common.h"

namespace fastrl {

namespace py = pybind11;

// The leading fields of a "dltensor" capsule, from the DLPack specification.
struct DLTensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t ndim;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

struct DType {
  std::uint8_t code, bits;
  bool operator==(DType other) const { return code == other.code && bits == other.bits; }
};

template <class T>
constexpr DType kDType{};
template <>
inline constexpr DType kDType<Index>{0, 64};
template <>
inline constexpr DType kDType<float>{2, 32};
template <>
inline constexpr DType kDType<double>{2, 64};
template <>
inline constexpr DType kDType<Flag>{6, 8};

using Shape = std::vector<Index>;
std::string describe(const Shape& shape);

// Contiguous memory on the module's kind of device. Holding a Tensor keeps that memory alive.
class Tensor {
 public:
  Tensor(py::handle object, const char* name);

  const char* name() const { return name_; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  int device() const { return device_; }
  Index numel() const { return numel_; }
  Index nbytes() const { return numel_ * (dtype_.bits / 8); }
  char* bytes() const { return data_; }

  template <class T>
  bool is() const {
    return dtype_ == kDType<T>;
  }
  // The length of an axis of a tensor that must have `ndim` of them.
  Index length(Index axis, Index ndim) const;
  void expect(DType dtype, const Shape& shape) const;

  template <class T>
  T* data(const Shape& shape) const {
    expect(kDType<T>, shape);
    return reinterpret_cast<T*>(data_);
  }

 private:
  const char* name_;
  py::object capsule_;
  Shape shape_;
  DType dtype_;
  int device_;
  Index numel_ = 1;
  char* data_;
};

// The tensors of one call or one bound object, kept alive together.
class Arguments {
 public:
  Arguments() { held_.reserve(20); }

  template <class T>
  const T* read(py::handle object, const char* name, const Shape& shape) {
    return hold(Tensor(object, name), false).data<T>(shape);
  }
  template <class T>
  T* write(py::handle object, const char* name, const Shape& shape) {
    return hold(Tensor(object, name), true).data<T>(shape);
  }
  // Null for None.
  template <class T>
  const T* read_optional(py::handle object, const char* name, const Shape& shape) {
    return object.is_none() ? nullptr : read<T>(object, name, shape);
  }
  template <class T>
  T* write_optional(py::handle object, const char* name, const Shape& shape) {
    return object.is_none() ? nullptr : write<T>(object, name, shape);
  }

  // Keeps `tensor` alive. Throws if it overlaps another held tensor and either is written. The
  // returned reference is valid until the next call.
  const Tensor& hold(Tensor tensor, bool written);
  // The device that all held tensors share. At least one tensor must be held.
  int device() const { return held_.at(0).first.device(); }

 private:
  std::vector<std::pair<Tensor, bool>> held_;
};

// Calls body(T{}) for the tensor's type, which must be float or double.
template <class Body>
auto with_float_type(const Tensor& tensor, const Body& body) {
  if (tensor.is<double>()) return body(double{});
  tensor.expect(kDType<float>, tensor.shape());
  return body(float{});
}

// Makes an InputError reach Python as a FastRLError.
void translate_input_errors();

// Returns `count` entries of `indices` from `first` on, after checking that each is a valid row.
Rows checked_rows(const Index* indices, Index first, Index count, Index table_rows);
int checked_threads(Index threads);

}  // namespace fastrl
