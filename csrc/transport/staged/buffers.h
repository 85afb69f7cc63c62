// Staging buffers, and the tensors that share their memory.
#pragma once

#include <ATen/core/Tensor.h>

#include "plan/layout.h"

namespace fused_gather::staged {

at::Tensor allocate_bytes(const at::Tensor& like, int64_t bytes);

// A tensor, not a view, on the memory of `base` from its first byte on.
at::Tensor reinterpret(const at::Tensor& base, at::ScalarType dtype, at::IntArrayRef shape);
at::Tensor flatten_as(const at::Tensor& tensor, at::ScalarType dtype);

// Both are contiguous and have as many bytes.
void copy_bytes(const at::Tensor& source, const at::Tensor& destination);

// Whether the tensor is a slot, or a staging buffer, of this size as it stands.
bool can_send_as_is(const at::Tensor& tensor, int64_t bytes);

// Each rank's shard within a buffer of bytes.
std::vector<at::Tensor> split_bytes(const at::Tensor& buffer, const Layout& layout, Slots slots);

// Copies a shard to the start of a tensor of bytes and zeroes the rest.
void fill_slot(const at::Tensor& slot, const at::Tensor& shard);

} // namespace fused_gather::staged
