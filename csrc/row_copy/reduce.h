#pragma once

#include "plan/reduce_scatter.h"

namespace fused_gather {

// Combines equally long arrays, two or more, in the order given. Half precision is accumulated
// in float32 and rounded once.
void reduce(
    Reduction reduction,
    at::ScalarType dtype,
    c10::ArrayRef<const std::byte*> inputs,
    std::byte* output,
    int64_t bytes);

} // namespace fused_gather
