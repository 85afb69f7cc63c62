// The ops' kernels, for CPU and CUDA alike. ops.cpp has their schemas.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>

namespace fused_gather {

at::Tensor gather_unpad(
    const at::Tensor& shard, int64_t dim, int64_t size, const std::string& group_name);

at::Tensor all_gather_rows(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    at::IntArrayRef sizes,
    std::string_view grad,
    bool async_op,
    const std::string& group_name);

at::Tensor reduce_scatter_rows(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view op,
    bool async_op,
    const std::string& group_name);

at::Tensor all_gather_flat(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    at::IntArrayRef sizes,
    const std::string& group_name);

at::Tensor reduce_scatter_flat(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view op,
    const std::string& group_name);

at::Tensor take_rows(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    const std::string& group_name);

// The staged transport's local steps, for graphs that hold torch's own collective between them.
at::Tensor pad_shard(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    int64_t slot_numel,
    const std::string& group_name);

at::Tensor pack(const at::Tensor& tensor, int64_t dim, int64_t num_ranks, int64_t slot_numel);

at::Tensor unpack(const at::Tensor& staging, at::IntArrayRef shape, int64_t dim, int64_t num_ranks);

// Whether the group's CPU tensors take the direct transport. The first call is a collective.
bool is_direct(const std::string& group_name);

} // namespace fused_gather
