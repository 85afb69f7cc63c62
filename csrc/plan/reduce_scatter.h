// Every rank gets its own shard of the reduction of all ranks' tensors.
#pragma once

#include "plan/agreement.h"
#include "plan/output.h"

namespace fused_gather {

enum class Reduction { kSum, kAvg, kProduct, kMin, kMax };

struct ReduceScatter {
  const at::Tensor& input;
  int64_t dim;
  // The result's length along `dim`.
  int64_t rows;
  // Empty for torch.chunk's split.
  at::IntArrayRef sizes = {};
  std::string_view op = "sum";
  // The caller's buffer for the result, if there is one.
  const at::Tensor* out = nullptr;

  struct Plan {
    Layout layout;
    int64_t dim;
    Reduction reduction;
    Output output;
  };
  static constexpr std::string_view kRemedy =
      "All ranks must pass the same dtype, shape, dim, sizes and op.";

  Plan plan(Member member) const;
  Claim claim(const Plan& plan, Member member) const;
  std::string describe() const;
};

} // namespace fused_gather
