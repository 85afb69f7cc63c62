// Copies between a full tensor and a staging buffer, on the device that holds them.
#pragma once

#include <ATen/core/Tensor.h>

#include "plan/output.h"
#include "row_copy/byte_map.h"

namespace fused_gather {

// A thread is worth waking for this many bytes.
constexpr int64_t kCpuGrainBytes = 128 << 10;

inline const std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<const std::byte*>(tensor.const_data_ptr());
}

inline std::byte* mutable_bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.mutable_data_ptr());
}

// Both tensors are contiguous, on one device and as large as the layout says. On CUDA this
// enqueues one kernel on the current stream or, where there is none, torch's own copies.
void copy_rows(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const at::Tensor& source,
    const at::Tensor& destination);

// An uninitialised tensor that is about to be written in full.
at::Tensor allocate(at::IntArrayRef shape, const at::TensorOptions& options);

// The caller's buffer, or else a new tensor.
inline at::Tensor obtain(const Output& output, const at::Tensor& like) {
  return output.buffer ? *output.buffer : allocate(output.shape, like.options());
}

} // namespace fused_gather
