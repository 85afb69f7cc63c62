#include "call.h"

#include <c10/util/safe_numerics.h>

#include <sstream>

namespace fused_gather {
namespace {

std::string dtype_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

Reduction parse_reduction(std::string_view name, const at::Tensor& tensor) {
  constexpr std::string_view kNames[] = {"sum", "avg", "product", "min", "max"};
  const auto* found = std::find(std::begin(kNames), std::end(kNames), name);
  TORCH_CHECK_VALUE(
      found != std::end(kNames), "op is '", name, "'; use 'sum', 'avg', 'product', 'min' or 'max'");
  const auto reduction = static_cast<Reduction>(found - kNames);

  bool supported = false;
  switch (tensor.scalar_type()) {
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat:
    case at::kDouble:
      supported = true;
      break;
    case at::kByte:
    case at::kChar:
    case at::kInt:
    case at::kLong:
      supported = reduction != Reduction::kAvg;
      break;
    case at::kComplexHalf:
    case at::kComplexFloat:
    case at::kComplexDouble:
      supported = reduction == Reduction::kSum || reduction == Reduction::kAvg;
      break;
    default:
      break;
  }
  TORCH_CHECK_VALUE(
      supported, "cannot reduce ", dtype_name(tensor), " with op '", name,
      "'; convert the tensor to float32 first");
  return reduction;
}

std::vector<int64_t> first_rows_of(at::IntArrayRef sizes, int64_t size, int64_t num_ranks) {
  TORCH_CHECK_VALUE(
      static_cast<int64_t>(sizes.size()) == num_ranks, "sizes has ", sizes.size(),
      " entries, but the group has ", num_ranks, " ranks; pass one size for each rank");
  TORCH_CHECK_VALUE(
      num_ranks <= kMaxRaggedRanks, "ragged collectives take up to ", kMaxRaggedRanks,
      " ranks, but the group has ", num_ranks, "; use subgroups");
  std::vector<int64_t> first_rows(num_ranks + 1);
  for (int64_t rank = 0; rank < num_ranks; ++rank) {
    TORCH_CHECK_VALUE(
        sizes[rank] >= 0 &&
            !c10::add_overflows(first_rows[rank], sizes[rank], &first_rows[rank + 1]),
        "sizes[", rank, "] is ", sizes[rank], "; pass each rank's length, 0 or more");
  }
  TORCH_CHECK_VALUE(
      first_rows.back() == size, "sizes add up to ", first_rows.back(),
      ", but the full tensor has ", size, " rows; pass sizes that cover it exactly");
  return first_rows;
}

void check_shard(const at::Tensor& shard, int64_t dim, const Layout& layout, int rank) {
  const bool ragged = layout.is_ragged();
  TORCH_CHECK_VALUE(
      shard.size(dim) == layout.shard_rows(rank), "rank ", rank, " of ", layout.num_ranks,
      " holds ", shard.size(dim), " rows along dim ", dim, ", but ",
      ragged ? std::string("sizes") : c10::str("torch.chunk of ", layout.rows), " gives it ",
      layout.shard_rows(rank),
      ragged ? "; correct sizes, or pass sizes=None to exchange them"
             : "; for other splits use gather_ragged");
}

at::DimVector shape_with(const at::Tensor& like, int64_t dim, int64_t rows) {
  at::DimVector shape(like.sizes());
  shape[dim] = rows;
  return shape;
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
#ifndef FUSED_GATHER_CUDA
  TORCH_CHECK_VALUE(
      tensor.is_cpu(), "the tensor is on ", tensor.device(),
      ", but fused_gather was built without CUDA; put an nvcc of torch's CUDA version on PATH "
      "(or set CUDA_HOME) and import it again");
#endif
}

int64_t wrap_dim(const at::Tensor& tensor, int64_t dim) {
  const int64_t ndim = tensor.dim();
  TORCH_CHECK_VALUE(ndim > 0, "a 0-d tensor has no dim ", dim, "; add one with unsqueeze(0)");
  TORCH_CHECK_VALUE(
      -ndim <= dim && dim < ndim, "dim ", dim, " is out of range for shape ", tensor.sizes(),
      "; use a dim from ", -ndim, " to ", ndim - 1);
  return dim < 0 ? dim + ndim : dim;
}

Layout make_layout(
    const at::Tensor& like, int64_t dim, int64_t size, at::IntArrayRef sizes, int64_t num_ranks) {
  TORCH_CHECK_VALUE(
      num_ranks > 0 && num_ranks <= INT32_MAX, "a group cannot have ", num_ranks, " ranks");
  Layout layout{1, size, static_cast<int64_t>(like.itemsize()), static_cast<int>(num_ranks), {}};
  if (!sizes.empty()) {
    layout.first_rows = first_rows_of(sizes, size, num_ranks);
  }
  TORCH_CHECK_VALUE(size >= 0, "size is ", size, "; pass the full length along dim ", dim);

  // Padding must fit too, and so must the strides of an empty tensor.
  constexpr int64_t kMaxBytes = int64_t{1} << 62;
  int64_t bytes = 0;
  bool overflows = c10::add_overflows(size, num_ranks, &bytes) ||
                   c10::mul_overflows(bytes, layout.row_bytes, &bytes);
  for (int64_t other = 0; other < like.dim(); ++other) {
    if (other != dim) {
      overflows |= c10::mul_overflows(bytes, std::max<int64_t>(like.size(other), 1), &bytes);
    }
  }
  TORCH_CHECK_VALUE(
      !overflows && bytes < kMaxBytes, "size ", size, " along dim ", dim, " of shape ",
      like.sizes(), " overflows a 64-bit byte count; pass the full length along that dim");

  layout.outer = c10::multiply_integers(like.sizes().slice(0, dim));
  layout.row_bytes *= c10::multiply_integers(like.sizes().slice(dim + 1));
  return layout;
}

void check_expected_rows(int64_t rows, const Layout& layout, int rank) {
  TORCH_CHECK_VALUE(
      rows == layout.shard_rows(rank), "rank ", rank, " expects ", rows,
      " rows, but its shard has ", layout.shard_rows(rank),
      "; trace or export the program on the rank that runs it");
}

Plan Call::plan(int rank, int num_ranks) const {
  check_tensor(input);
  const int64_t wrapped = wrap_dim(input, dim);
  const bool gathers = kind == Kind::kGather;
  Plan result{
      make_layout(input, wrapped, gathers ? output_rows : input.size(wrapped), sizes, num_ranks),
      wrapped, gathers ? Reduction::kSum : parse_reduction(reduction, input),
      shape_with(input, wrapped, output_rows)};
  if (gathers) {
    check_shard(input, wrapped, result.layout, rank);
  } else {
    check_expected_rows(output_rows, result.layout, rank);
  }
  return result;
}

uint64_t Call::digest(const Plan& plan) const {
  uint64_t hash = 0;
  const auto mix = [&hash](auto value) {
    hash = (hash + static_cast<uint64_t>(value) + 1) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    hash ^= hash >> 32;
  };
  mix(kind);
  mix(plan.reduction);
  mix(input.scalar_type());
  mix(input.device().type());
  mix(input.dim());
  mix(plan.dim);
  for (const int64_t length : shape_with(input, plan.dim, plan.layout.rows)) {
    mix(length);
  }
  for (const int64_t length : sizes) {
    mix(length);
  }
  return hash | 1;
}

std::string Call::describe() const {
  std::ostringstream text;
  if (kind == Kind::kGather) {
    text << "gather of ";
  } else {
    text << "reduce-scatter (" << reduction << ") of ";
  }
  text << c10::DeviceTypeName(input.device().type(), /*lower_case=*/true) << ' '
       << dtype_name(input);
  if (!input.is_nested()) {
    text << input.sizes();
  }
  text << " along dim " << dim;
  if (kind == Kind::kGather) {
    text << " to size " << output_rows;
  }
  if (!sizes.empty()) {
    constexpr size_t kShown = 16;
    text << " with sizes " << sizes.slice(0, std::min(sizes.size(), kShown))
         << (sizes.size() > kShown ? "..." : "");
  }
  return text.str();
}

} // namespace fused_gather
