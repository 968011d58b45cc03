// Reads a DLPack capsule as a View, so that the extension needs nothing of torch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <utility>

#include "kernels.h"

namespace crg {

// The memory layout of DLPack's DLTensor, with which a "dltensor" capsule's payload begins.
struct DlpackTensor {
  char* data;
  std::int32_t device_type, device_index, dims;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

inline Dtype dtype_of(const DlpackTensor& tensor) {
  constexpr int kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4;
  switch (tensor.lanes == 1 ? tensor.type_code * 100 + tensor.bits : 0) {
    case kFloat * 100 + 32: return Dtype::f32;
    case kFloat * 100 + 16: return Dtype::f16;
    case kBfloat * 100 + 16: return Dtype::bf16;
    case kInt * 100 + 32: return Dtype::i32;
    case kInt * 100 + 8: return Dtype::i8;
    case kUnsigned * 100 + 8: return Dtype::u8;
    default: throw std::invalid_argument("has a dtype that no kernel takes");
  }
}

// The capsule is borrowed, not consumed: the view is valid while the capsule lives.
inline View view_of(pybind11::handle capsule, int dims) {
  const auto* tensor = static_cast<const DlpackTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw pybind11::error_already_set();
  constexpr int kCpu = 1, kPinned = 3;
  if (tensor->device_type != kCpu && tensor->device_type != kPinned) throw std::invalid_argument("is not on the CPU");
  if (tensor->dims != dims) throw std::invalid_argument("must have " + std::to_string(dims) + " dimensions");
  View view;
  view.dtype = dtype_of(*tensor);
  Index elements = 1;
  for (int d = dims - 1; d >= 0; --d) {
    view.shape[d] = tensor->shape[d];
    view.stride[d] = (tensor->strides ? tensor->strides[d] : elements) * (tensor->bits / 8);
    elements *= view.shape[d];
  }
  if (elements && view.shape[dims - 1] > 1 && view.stride[dims - 1] != tensor->bits / 8) {
    throw std::invalid_argument("must be contiguous in its last dimension");
  }
  if (elements && !tensor->data) throw std::invalid_argument("has no memory");
  if (elements) view.data = tensor->data + tensor->byte_offset;
  return view;
}

}  // namespace crg
