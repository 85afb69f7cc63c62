// The kernel of `_enter_call`, which Inductor's Python code calls without the dispatcher.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

namespace fused_gather {

// `shard_rows` is empty, or holds those of a gather's shard that nothing has checked yet.
void enter_call(
    std::string_view kind,
    c10::IntArrayRef shape,
    int64_t dim,
    c10::ScalarType dtype,
    bool is_on_cpu,
    std::string_view group_name,
    bool is_prelude,
    c10::IntArrayRef shard_rows);

} // namespace fused_gather
