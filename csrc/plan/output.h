// Where a collective's result goes.
#pragma once

#include "plan/arguments.h"

namespace fused_gather {

// Whether a tensor's memory is its values, in order. A conjugate or negative view's is not.
inline bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.is_contiguous() && !tensor.is_conj() &&
         !tensor.is_neg();
}

struct Output {
  at::DimVector shape;
  // The caller's buffer, if a transport can write to it as to a new tensor.
  const at::Tensor* buffer = nullptr;
};

// Raises unless `out`, if there is one, can take a result of this shape from `input`. They may
// share memory only in place: the smaller is the rows from `first_row` on, along `dim`, of the
// other.
Output checked_output(
    at::DimVector shape,
    const at::Tensor* out,
    const at::Tensor& input,
    int64_t dim,
    int64_t first_row);

// Whether any byte between the first and last of one tensor is also between those of the other.
bool may_overlap(const at::Tensor& a, const at::Tensor& b);

} // namespace fused_gather
