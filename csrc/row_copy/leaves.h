// The copies between a batch's leaves and the one message that holds them all, end to end.
// Python has compared the shapes; these loops are here because they would take most of its time.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <variant>

namespace fused_gather {

at::Tensor pack_leaves(const std::vector<at::Tensor>& leaves, at::Device device);

using Shape = std::vector<int64_t>;
// A result's dtype and shape, and the shape of each rank's rows in it.
using JoinedLeaf = std::tuple<at::ScalarType, Shape, std::vector<Shape>>;

// `messages` is every rank's, in rank order. Rows narrower than their result get `pad_value`.
std::vector<at::Tensor> unpack_leaves(
    const at::Tensor& messages,
    const std::vector<JoinedLeaf>& leaves,
    std::optional<std::variant<int64_t, double>> pad_value);

} // namespace fused_gather
