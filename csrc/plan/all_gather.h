// Every rank gets all shards, joined along one dim.
#pragma once

#include "plan/agreement.h"
#include "plan/output.h"

namespace fused_gather {

struct AllGather {
  const at::Tensor& input;
  int64_t dim;
  // The result's length along `dim`.
  int64_t size;
  // Empty for torch.chunk's split.
  at::IntArrayRef sizes = {};
  // Moves no data here, but ranks that differ in it would part ways in the backward pass.
  std::string_view grad = "sum";
  // The caller's buffer for the result, if there is one.
  const at::Tensor* out = nullptr;

  struct Plan {
    Layout layout;
    int64_t dim;
    Output output;
  };
  static constexpr std::string_view kRemedy =
      "All ranks must pass the same dtype, dim, full size, other dims and grad. gather_ragged "
      "with sizes=None finds out the lengths along dim, and gather_batch with a pad_value pads "
      "the other dims. If DTensor.from_local guessed the size, as in a default "
      "tensor-parallel plan, call fused_gather.enable(keep_sharded=True) before "
      "parallelize_module.";

  Plan plan(Member member) const;
  Claim claim(const Plan& plan, Member member) const;
  std::string describe() const;
};

// The ranks' lengths, for a gather whose sizes are not given.
struct AllGatherLengths {
  const at::Tensor& input;
  int64_t dim;
  std::string_view grad;

  struct Plan {
    int64_t dim;
    // What to tell each rank; one number serves all.
    std::vector<int64_t> lengths;
  };
  static constexpr std::string_view kRemedy =
      "Only the length along dim may differ between ranks: they must pass the same dtype, dim, "
      "other dims and grad. A rank with no rows passes an empty tensor of that dtype and those "
      "other dims. To pad the other dims, use gather_batch with a pad_value.";

  Plan plan(Member member) const;
  Claim claim(const Plan& plan, Member member) const;
  std::string describe() const;
};

} // namespace fused_gather
