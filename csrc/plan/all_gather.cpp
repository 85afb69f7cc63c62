#include "plan/all_gather.h"

namespace fused_gather {
namespace {

std::string describe_grad(std::string_view grad) {
  return grad == "sum" ? "" : c10::str(", grad='", grad, "'");
}

} // namespace

AllGather::Plan AllGather::plan(Member member) const {
  check_tensor(input);
  const int64_t wrapped = wrap_dim(input.sizes(), dim);
  at::DimVector shape = shape_with(input.sizes(), wrapped, size);
  Layout layout = make_layout(shape, input.itemsize(), wrapped, {sizes}, member.num_ranks);
  check_shard(input.sizes(), wrapped, layout, member.rank, "sizes", "gather_ragged");
  Output output =
      checked_output(std::move(shape), out, input, wrapped, layout.first_row(member.rank));
  return {std::move(layout), wrapped, std::move(output)};
}

Claim AllGather::claim(const Plan& plan, Member /*member*/) const {
  return {
      .digest = Digest::of("gather", input, plan.dim, plan.output.shape, sizes, grad),
      .largest_piece_bytes = plan.layout.max_shard_bytes()};
}

std::string AllGather::describe() const {
  return c10::str(
      "gather of ", describe_tensor(input), " along dim ", dim, " to size ", size,
      describe_sizes({sizes}), describe_grad(grad));
}

AllGatherLengths::Plan AllGatherLengths::plan(Member /*member*/) const {
  check_tensor(input);
  const int64_t wrapped = wrap_dim(input.sizes(), dim);
  return {wrapped, {input.size(wrapped)}};
}

Claim AllGatherLengths::claim(const Plan& plan, Member /*member*/) const {
  return {Digest::of("gather", input, plan.dim, shape_with(input.sizes(), plan.dim, -1), grad)};
}

std::string AllGatherLengths::describe() const {
  return c10::str("gather of ", describe_tensor(input), " along dim ", dim, describe_grad(grad));
}

} // namespace fused_gather
