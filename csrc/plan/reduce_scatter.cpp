#include "plan/reduce_scatter.h"

namespace fused_gather {
namespace {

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

} // namespace

ReduceScatter::Plan ReduceScatter::plan(Member member) const {
  check_tensor(input);
  const int64_t wrapped = wrap_dim(input.sizes(), dim);
  Layout layout = make_layout(input.sizes(), input.itemsize(), wrapped, {sizes}, member.num_ranks);
  const Reduction reduction = parse_reduction(op, input);
  check_expected_rows(rows, layout, member.rank);
  Output output = checked_output(
      shape_with(input.sizes(), wrapped, rows), out, input, wrapped, layout.first_row(member.rank));
  return {std::move(layout), wrapped, reduction, std::move(output)};
}

Claim ReduceScatter::claim(const Plan& plan, Member /*member*/) const {
  return {
      .digest = Digest::of("reduce-scatter", input, plan.dim, input.sizes(), sizes, plan.reduction),
      .largest_piece_bytes = plan.layout.max_shard_bytes()};
}

std::string ReduceScatter::describe() const {
  return c10::str(
      "reduce-scatter (", op, ") of ", describe_tensor(input), " along dim ", dim,
      describe_sizes({sizes}));
}

} // namespace fused_gather
