#include "row_copy/leaves.h"

#include <cstring>

#include "row_copy/row_copy.h"

namespace fused_gather {
namespace {

// For small leaves a memcpy is many times faster than a call through torch.
bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// With an element's bytes as a last dim: a leaf may start at any byte of a message.
at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.unsqueeze(-1).view(at::kByte);
}

} // namespace

at::Tensor pack_leaves(const std::vector<at::Tensor>& leaves, at::Device device) {
  const at::NoGradGuard no_grad;
  int64_t at = 0;
  for (const at::Tensor& leaf : leaves) {
    at += static_cast<int64_t>(leaf.nbytes());
  }
  const at::Tensor message = allocate({at}, at::device(device).dtype(at::kByte));
  at = 0;
  for (const at::Tensor& leaf : leaves) {
    const auto bytes = static_cast<int64_t>(leaf.nbytes());
    if (bytes > 0 && message.is_cpu() && is_plain_memory(leaf)) {
      std::memcpy(mutable_bytes_of(message) + at, bytes_of(leaf), bytes);
    } else if (bytes > 0) {
      const at::Tensor source = as_bytes(leaf.resolve_conj().resolve_neg());
      message.narrow(0, at, bytes).view(source.sizes()).copy_(source);
    }
    at += bytes;
  }
  return message;
}

std::vector<at::Tensor> unpack_leaves(
    const at::Tensor& messages,
    const std::vector<JoinedLeaf>& leaves,
    std::optional<std::variant<int64_t, double>> pad_value) {
  std::vector<at::Tensor> results;
  for (const auto& [dtype, shape, _] : leaves) {
    results.push_back(allocate(shape, messages.options().dtype(dtype)));
  }
  std::vector<int64_t> next_rows(leaves.size());
  const size_t num_ranks = leaves.empty() ? 0 : std::get<2>(leaves[0]).size();
  int64_t at = 0;
  for (size_t rank = 0; rank < num_ranks; ++rank) {
    for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
      const at::Tensor& result = results[leaf];
      const at::IntArrayRef shape = std::get<2>(leaves[leaf]).at(rank);
      const int64_t first_row = std::exchange(next_rows[leaf], next_rows[leaf] + shape.at(0));
      const int64_t bytes = c10::multiply_integers(shape) * result.element_size();
      TORCH_INTERNAL_ASSERT(
          bytes >= 0 && bytes <= messages.numel() - at && next_rows[leaf] <= result.size(0));
      const bool is_padded = shape.slice(1) != result.sizes().slice(1);
      if (bytes > 0 && !is_padded && messages.is_cpu()) {
        std::memcpy(
            mutable_bytes_of(result) + first_row * (bytes / shape[0]), bytes_of(messages) + at,
            bytes);
      } else if (shape[0] > 0) {
        at::Tensor rows = result.narrow(0, first_row, shape[0]);
        if (is_padded) {
          std::visit([&](auto value) { rows.fill_(value); }, pad_value.value());
        }
        for (int64_t dim = 1; dim < rows.dim(); ++dim) {
          rows = rows.narrow(dim, 0, shape.at(dim));
        }
        rows = as_bytes(rows);
        rows.copy_(messages.narrow(0, at, bytes).view(rows.sizes()));
      }
      at += bytes;
    }
  }
  return results;
}

} // namespace fused_gather
