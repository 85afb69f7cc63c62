// A gather or a reduce-scatter that runs as torch's own collective or pipeline.
#pragma once

#include <c10/util/accumulate.h>

#include "plan/agreement.h"

namespace fused_gather {

struct GraphCall {
  std::string_view kind;
  // Of the whole.
  at::IntArrayRef shape;
  size_t dim;
  at::ScalarType dtype;
  // Whether the same call may be noted again, in another form.
  bool is_prelude;

  static constexpr std::string_view kRemedy =
      "All ranks must pass the same dtype, dim, full size and other dims. If DTensor.from_local "
      "guessed the size, pass it the shape and the stride, or for a tensor-parallel plan call "
      "fused_gather.enable(keep_sharded=True) before parallelize_module.";

  // Of the layout alone: calls that differ in nothing else may share a cached graph.
  Claim claim() const {
    const int64_t num_lines = c10::multiply_integers(shape.slice(0, dim));
    const int64_t row_numel = c10::multiply_integers(shape.slice(dim + 1));
    return {Digest::of(kind, dtype, num_lines, shape[dim], row_numel)};
  }

  std::string describe() const {
    return c10::str(
        kind, " along dim ", dim, " of a whole of ", shape, " in ",
        c10::getDtypeNames(dtype).first);
  }
};

} // namespace fused_gather
