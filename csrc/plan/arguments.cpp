#include "plan/arguments.h"

#include <c10/util/safe_numerics.h>

namespace fused_gather {
namespace {

std::vector<int64_t> first_rows_of(Sizes given, int64_t size, int64_t num_ranks) {
  const auto [sizes, name] = given;
  TORCH_CHECK_VALUE(
      static_cast<int64_t>(sizes.size()) == num_ranks, name, " has ", sizes.size(),
      " entries, but the group has ", num_ranks, " ranks; pass one size for each rank");
  TORCH_CHECK_VALUE(
      num_ranks <= kMaxRaggedRanks, "ragged collectives take up to ", kMaxRaggedRanks,
      " ranks, but the group has ", num_ranks, "; use subgroups");
  std::vector<int64_t> first_rows(num_ranks + 1);
  for (int64_t rank = 0; rank < num_ranks; ++rank) {
    TORCH_CHECK_VALUE(
        sizes[rank] >= 0 &&
            !c10::add_overflows(first_rows[rank], sizes[rank], &first_rows[rank + 1]),
        name, "[", rank, "] is ", sizes[rank], "; pass each rank's length, 0 or more");
  }
  TORCH_CHECK_VALUE(
      first_rows.back() == size, name, " add up to ", first_rows.back(),
      ", but the full tensor has ", size, " rows; pass sizes that cover it exactly");
  return first_rows;
}

} // namespace

void check_tensor(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
      "expected a dense tensor, but got ", tensor.toString(),
      "; convert it with to_dense(), to_padded_tensor() or dequantize()");
  TORCH_CHECK_VALUE(
      tensor.is_cpu() || tensor.is_cuda(), "the tensor is on ", tensor.device(),
      "; move it to the CPU or a CUDA device");
}

int64_t wrap_dim(at::IntArrayRef shape, int64_t dim) {
  const int64_t ndim = std::ssize(shape);
  TORCH_CHECK_VALUE(ndim > 0, "a 0-d tensor has no dim ", dim, "; add one with unsqueeze(0)");
  TORCH_CHECK_VALUE(
      -ndim <= dim && dim < ndim, "dim ", dim, " is out of range for shape ", shape,
      "; use a dim from ", -ndim, " to ", ndim - 1);
  return dim < 0 ? dim + ndim : dim;
}

at::DimVector shape_with(at::IntArrayRef shape, int64_t dim, int64_t rows) {
  at::DimVector result(shape);
  result[dim] = rows;
  return result;
}

Layout make_layout(
    at::IntArrayRef shape, int64_t item_bytes, int64_t dim, Sizes sizes, int64_t num_ranks) {
  TORCH_CHECK_VALUE(
      num_ranks > 0 && num_ranks <= INT32_MAX, "a group cannot have ", num_ranks, " ranks");
  const int64_t size = shape[dim];
  Layout layout{1, size, item_bytes, static_cast<int>(num_ranks), {}};
  if (!sizes.values.empty()) {
    layout.first_rows = first_rows_of(sizes, size, num_ranks);
  }
  TORCH_CHECK_VALUE(size >= 0, "size is ", size, "; pass the full length along dim ", dim);

  // Padding must fit too, and so must the strides of an empty tensor.
  constexpr int64_t kMaxBytes = int64_t{1} << 62;
  int64_t bytes = 0;
  bool overflows =
      c10::add_overflows(size, num_ranks, &bytes) || c10::mul_overflows(bytes, item_bytes, &bytes);
  for (int64_t other = 0; other < std::ssize(shape); ++other) {
    if (other != dim) {
      overflows |= c10::mul_overflows(bytes, std::max<int64_t>(shape[other], 1), &bytes);
    }
  }
  TORCH_CHECK_VALUE(
      !overflows && bytes < kMaxBytes, "size ", size, " along dim ", dim, " of shape ", shape,
      " overflows a 64-bit byte count; pass the full length along that dim");

  layout.outer = c10::multiply_integers(shape.slice(0, dim));
  layout.row_bytes *= c10::multiply_integers(shape.slice(dim + 1));
  return layout;
}

void check_shard(
    at::IntArrayRef shape,
    int64_t dim,
    const Layout& layout,
    int rank,
    std::string_view sizes_name,
    std::string_view ragged_function) {
  const bool ragged = layout.is_ragged();
  TORCH_CHECK_VALUE(
      shape[dim] == layout.shard_rows(rank), "rank ", rank, " of ", layout.num_ranks, " holds ",
      shape[dim], " rows along dim ", dim, ", but ",
      ragged ? std::string(sizes_name) : c10::str("torch.chunk of ", layout.rows), " gives it ",
      layout.shard_rows(rank),
      ragged
          ? c10::str("; correct ", sizes_name, ", or pass ", sizes_name, "=None to exchange them")
          : c10::str("; for other splits use ", ragged_function));
}

void check_expected_rows(int64_t rows, const Layout& layout, int rank) {
  TORCH_CHECK_VALUE(
      rows == layout.shard_rows(rank), "rank ", rank, " expects ", rows,
      " rows, but its shard has ", layout.shard_rows(rank),
      "; trace or export the program on the rank that runs it");
}

std::string dtype_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

std::string describe_tensor(const at::Tensor& tensor) {
  return c10::str(
      c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true), ' ', dtype_name(tensor),
      tensor.is_nested() ? "" : c10::str(tensor.sizes()));
}

std::string describe_sizes(Sizes sizes) {
  constexpr size_t kShown = 16;
  const size_t count = sizes.values.size();
  return count == 0 ? ""
                    : c10::str(
                          " with ", sizes.name, " ", sizes.values.slice(0, std::min(count, kShown)),
                          count > kShown ? "..." : "");
}

} // namespace fused_gather
