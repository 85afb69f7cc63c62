#include "plan/all_to_all.h"

namespace fused_gather {
namespace {

std::string describe_split(
    const at::Tensor& input, int64_t gather_dim, int64_t scatter_dim, at::IntArrayRef send_sizes) {
  return c10::str(
      "all-to-all of ", describe_tensor(input), ", joining dim ", gather_dim, " and splitting dim ",
      scatter_dim, describe_sizes({send_sizes, "send_sizes"}));
}

// The layout of a shard that goes to one rank, whole.
Layout all_for(int rank, Layout layout, int64_t rows) {
  layout.rows = rows;
  layout.first_rows.assign(layout.num_ranks + 1, rows);
  std::fill_n(layout.first_rows.begin(), rank + 1, 0);
  return layout;
}

} // namespace

AllToAll::Plan AllToAll::plan(Member member) const {
  check_tensor(input);
  const int64_t gather = wrap_dim(input.sizes(), gather_dim);
  const int64_t scatter = wrap_dim(input.sizes(), scatter_dim);
  TORCH_CHECK_VALUE(
      send_sizes.empty() == recv_sizes.empty(), "send_sizes has ", send_sizes.size(),
      " entries and recv_sizes ", recv_sizes.size(), "; pass one size for each rank in both");
  const auto layout_of = [&](at::IntArrayRef shape, int64_t dim, Sizes sizes) {
    return make_layout(shape, input.itemsize(), dim, sizes, member.num_ranks);
  };
  const auto check_own_shard = [&](const Layout& layout) {
    check_shard(input.sizes(), gather, layout, member.rank, "recv_sizes", "all_to_all_ragged");
  };

  Layout send = layout_of(input.sizes(), scatter, {send_sizes, "send_sizes"});
  at::DimVector shape = shape_with(input.sizes(), gather, size);
  if (gather != scatter) {
    check_expected_rows(rows, send, member.rank);
    shape[scatter] = rows;
  }
  Layout receive = layout_of(shape, gather, {recv_sizes, "recv_sizes"});

  if (gather != scatter) {
    check_own_shard(receive);
  } else if (receive.is_ragged()) {
    TORCH_CHECK_VALUE(
        rows == size, "the result cannot be both ", size, " and ", rows, " rows long");
    TORCH_CHECK_VALUE(
        send_sizes[member.rank] == recv_sizes[member.rank], "rank ", member.rank, " sends itself ",
        send_sizes[member.rank], " rows, but recv_sizes expects ", recv_sizes[member.rank],
        "; correct recv_sizes, or pass recv_sizes=None to exchange them");
  } else {
    // A torch.chunk piece along the same dim is the one that this rank already has.
    check_own_shard(receive);
    check_expected_rows(rows, receive, member.rank);
    shape[scatter] = rows;
    send = receive = all_for(member.rank, send, rows);
  }
  return {std::move(send), std::move(receive), gather, scatter, {std::move(shape)}};
}

Claim AllToAll::claim(const Plan& plan, Member member) const {
  const bool exchanges_tokens = plan.gather_dim == plan.scatter_dim && !send_sizes.empty();
  const auto shared = [&](at::IntArrayRef sizes) {
    return exchanges_tokens ? at::IntArrayRef() : sizes;
  };
  Claim claim{Digest::of(
      "all-to-all", input, plan.gather_dim, plan.scatter_dim,
      shape_with(input.sizes(), plan.gather_dim, exchanges_tokens ? -1 : size), shared(send_sizes),
      shared(recv_sizes))};
  for (int peer = 0; peer < member.num_ranks; ++peer) {
    if (exchanges_tokens) {
      claim.balance += Digest::of(member.rank, peer, send_sizes[peer]) -
                       Digest::of(peer, member.rank, recv_sizes[peer]);
    }
    if (peer != member.rank) {
      claim.largest_piece_bytes = std::max(claim.largest_piece_bytes, plan.send.shard_bytes(peer));
    }
  }
  return claim;
}

std::string AllToAll::describe() const {
  return describe_split(input, gather_dim, scatter_dim, send_sizes) +
         (recv_sizes.empty() ? c10::str(" to size ", size)
                             : describe_sizes({recv_sizes, "recv_sizes"}));
}

AllToAllLengths::Plan AllToAllLengths::plan(Member member) const {
  check_tensor(input);
  const int64_t gather = wrap_dim(input.sizes(), gather_dim);
  const int64_t scatter = wrap_dim(input.sizes(), scatter_dim);
  TORCH_CHECK_VALUE(!send_sizes.empty(), "send_sizes is empty; pass one size for each rank");
  make_layout(
      input.sizes(), input.itemsize(), scatter, {send_sizes, "send_sizes"}, member.num_ranks);
  return {
      gather, scatter,
      gather == scatter ? send_sizes.vec() : std::vector(member.num_ranks, input.size(gather))};
}

Claim AllToAllLengths::claim(const Plan& plan, Member /*member*/) const {
  return {Digest::of(
      "all-to-all", input, plan.gather_dim, plan.scatter_dim,
      shape_with(input.sizes(), plan.gather_dim, -1),
      plan.gather_dim == plan.scatter_dim ? at::IntArrayRef() : send_sizes)};
}

std::string AllToAllLengths::describe() const {
  return describe_split(input, gather_dim, scatter_dim, send_sizes);
}

} // namespace fused_gather
