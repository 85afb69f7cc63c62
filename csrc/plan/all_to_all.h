// Every rank splits its tensor along one dim, sends each rank a piece, and joins what arrives along
// another dim or the same one.
#pragma once

#include "plan/agreement.h"
#include "plan/output.h"

namespace fused_gather {

struct AllToAll {
  const at::Tensor& input;
  int64_t gather_dim;
  // The length of all shards together along `gather_dim`.
  int64_t size;
  int64_t scatter_dim;
  // The result's length along `scatter_dim`.
  int64_t rows;
  // Both empty for torch.chunk's splits.
  at::IntArrayRef send_sizes = {};
  at::IntArrayRef recv_sizes = {};

  // Shard r of `send` on rank q is, byte for byte, shard q of `receive` on rank r.
  struct Plan {
    Layout send;    // the input, along scatter_dim
    Layout receive; // the result, along gather_dim
    int64_t gather_dim;
    int64_t scatter_dim;
    Output output;
  };
  static constexpr std::string_view kRemedy =
      "All ranks must pass the same dtype, dims and other lengths. With two different dims they "
      "must pass the same size or sizes too. With one dim for both, rank q's send_sizes[r] must "
      "equal rank r's recv_sizes[q]; recv_sizes=None finds them out.";

  Plan plan(Member member) const;
  Claim claim(const Plan& plan, Member member) const;
  std::string describe() const;
};

// What each rank is about to send this one, for an all-to-all whose recv_sizes are not given.
struct AllToAllLengths {
  const at::Tensor& input;
  int64_t gather_dim;
  int64_t scatter_dim;
  at::IntArrayRef send_sizes;

  struct Plan {
    int64_t gather_dim;
    int64_t scatter_dim;
    // What to tell each rank.
    std::vector<int64_t> lengths;
  };
  static constexpr std::string_view kRemedy =
      "Only the length along gather_dim may differ between ranks: they must pass the same dtype, "
      "dims and other lengths, and with two different dims the same send_sizes.";

  Plan plan(Member member) const;
  Claim claim(const Plan& plan, Member member) const;
  std::string describe() const;
};

} // namespace fused_gather
