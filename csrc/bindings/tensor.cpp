#include "bindings/tensor.h"

#include "core/threads.h"

namespace fastrl {
namespace {

// Each extension module accepts one DLPack device type: `_cuda` takes CUDA tensors, and `_core` CPU
// ones.
#ifdef FASTRL_CUDA_TENSORS
constexpr std::int32_t kDeviceType = 2;
constexpr const char* kPlace = "a CUDA device";
#else
constexpr std::int32_t kDeviceType = 1;
constexpr const char* kPlace = "the CPU";
#endif

struct Torch {
  py::object tensor_type, to_dlpack, is_neg;
};

// Looked up on first use, so that the module imports without torch. Never freed, since the
// interpreter is gone by the time that statics are.
const Torch& torch() {
  static const Torch* found = nullptr;
  if (!found) {
    const py::object type = py::module_::import("torch").attr("Tensor");
    found = new Torch{type, py::module_::import("torch.utils.dlpack").attr("to_dlpack"),
                      type.attr("is_neg")};
  }
  return *found;
}

py::object call(const py::object& function, py::handle argument) {
  PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::string describe(DType dtype) {
  static const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (dtype == kDType<Flag>) return "bool";
  return (dtype.code < 6 ? kinds[dtype.code] : "float") + std::to_string(dtype.bits);
}

}  // namespace

std::string describe(const Shape& shape) {
  std::string text = "[";
  for (const Index length : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(length);
  return text + "]";
}

Tensor::Tensor(py::handle object, const char* name) : name_(name) {
  require(py::isinstance(object, torch().tensor_type), name, " must be a tensor, not ",
          Py_TYPE(object.ptr())->tp_name);
  try {
    capsule_ = call(torch().to_dlpack, object);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(name, " must be a dense tensor on ", kPlace);
  }
  // DLPack drops torch's lazy negation, which would flip every sign.
  require(call(torch().is_neg, object).is(py::handle(Py_False)), name,
          " is a negated view; call resolve_neg() on it");
  const auto* raw = static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule_.ptr(), "dltensor"));
  if (!raw) throw py::error_already_set();
  require(raw->device_type == kDeviceType, name, " must be on ", kPlace);
  device_ = raw->device_id;
  require(raw->type_lanes == 1 && raw->type_bits >= 8, name, " has an unsupported dtype");
  dtype_ = {raw->type_code, raw->type_bits};
  shape_.assign(raw->shape, raw->shape + raw->ndim);
  bool contiguous = true;
  for (Index axis = raw->ndim - 1; axis >= 0; --axis) {
    contiguous &= !raw->strides || shape_[axis] == 1 || raw->strides[axis] == numel_;
    require(!__builtin_mul_overflow(numel_, shape_[axis], &numel_), name, " is too large");
  }
  // An empty tensor may have no address, and a null pointer here means an absent argument.
  alignas(16) static char nothing;
  data_ = &nothing;
  if (numel_ == 0) return;
  require(contiguous, name, " must be contiguous");
  require(raw->data, name, " has no memory");
  data_ = static_cast<char*>(raw->data) + raw->byte_offset;
  require(reinterpret_cast<std::uintptr_t>(data_) % least(dtype_.bits / 8, 8) == 0, name,
          " is not aligned to its dtype");
}

Index Tensor::length(Index axis, Index ndim) const {
  if (Index(shape_.size()) != ndim) {
    fail(name_, " must have ", ndim, " dimensions, not shape ", describe(shape_));
  }
  return shape_[axis];
}

void Tensor::expect(DType dtype, const Shape& shape) const {
  if (!(dtype_ == dtype)) fail(name_, " must be ", describe(dtype), ", not ", describe(dtype_));
  if (shape_ != shape)
    fail(name_, " must have shape ", describe(shape), ", not ", describe(shape_));
}

const Tensor& Arguments::hold(Tensor tensor, bool written) {
  const auto start = [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.bytes()); };
  for (const auto& [other, other_written] : held_) {
    require(tensor.device() == other.device(), tensor.name(), " is on another device than ",
            other.name());
    const bool overlap = start(tensor) < start(other) + other.nbytes() &&
                         start(other) < start(tensor) + tensor.nbytes();
    require(!overlap || !(written || other_written), tensor.name(), " shares memory with ",
            other.name());
  }
  return held_.emplace_back(std::move(tensor), written).first;
}

void translate_input_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const InputError& error) {
      py::set_error(py::module_::import("fastrl._utils.errors").attr("FastRLError"), error.what());
    }
  });
}

Rows checked_rows(const Index* indices, Index first, Index count, Index table_rows) {
  const Rows rows{indices, first, count};
  for (Index r = 0; r < count; ++r) {
    const Index row = rows[r];
    require(row >= 0 && row < table_rows, "row ", row, " is outside the ", table_rows, " rows");
  }
  return rows;
}

int checked_threads(Index threads) {
  require(threads >= 1, "threads must be at least 1, not ", threads);
  return int(least(threads, kMaxThreads));
}

}  // namespace fastrl
