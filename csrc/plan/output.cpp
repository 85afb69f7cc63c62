#include "plan/output.h"

#include <ATen/MemoryOverlap.h>

namespace fused_gather {
namespace {

intptr_t first_byte(const at::Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.const_data_ptr());
}

intptr_t end_byte(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return first_byte(tensor) + (last + 1) * tensor.element_size();
}

bool is_own_piece(const at::Tensor& piece, const at::Tensor& full, int64_t dim, int64_t first_row) {
  for (int64_t each = 0; each < piece.dim(); ++each) {
    if (piece.size(each) > 1 && piece.stride(each) != full.stride(each)) {
      return false;
    }
  }
  return first_byte(piece) == first_byte(full) + first_row * full.stride(dim) * full.element_size();
}

} // namespace

bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  return a.numel() > 0 && b.numel() > 0 && first_byte(a) < end_byte(b) &&
         first_byte(b) < end_byte(a);
}

Output checked_output(
    at::DimVector shape,
    const at::Tensor* out,
    const at::Tensor& input,
    int64_t dim,
    int64_t first_row) {
  if (out == nullptr) {
    return {std::move(shape)};
  }
  check_tensor(*out);
  TORCH_CHECK_VALUE(
      !out->_is_zerotensor(), "out is a zero tensor, which has no memory; pass its clone()");
  TORCH_CHECK_VALUE(
      out->sizes() == at::IntArrayRef(shape) && out->dtype() == input.dtype() &&
          out->device() == input.device(),
      "out is ", dtype_name(*out), out->sizes(), " on ", out->device(), ", but the result is ",
      dtype_name(input), at::IntArrayRef(shape), " on ", input.device(),
      "; pass a buffer of exactly that shape, dtype and device");
  TORCH_CHECK_VALUE(
      out->numel() == 0 || at::has_internal_overlap(*out) != at::MemOverlap::Yes,
      "out has strides ", out->strides(),
      ", so some of its elements are the same memory; pass a contiguous buffer");
  const bool grows = out->size(dim) > input.size(dim);
  TORCH_CHECK_VALUE(
      !may_overlap(*out, input) ||
          is_own_piece(grows ? input : *out, grows ? *out : input, dim, first_row),
      "out overlaps the input, whose first byte is ", first_byte(input) - first_byte(*out),
      " bytes from its own; pass separate memory, or let the shard be exactly this rank's rows of "
      "the whole, from row ",
      first_row, " along dim ", dim);
  return {std::move(shape), is_dense(*out) ? out : nullptr};
}

} // namespace fused_gather
