// The staged transport: the group's own collective on a staging buffer, and one row copy.
#pragma once

#include "call.h"
#include "group.h"

namespace fused_gather::staged {

// With `async`, the result must pass through c10d's wait_tensor before it is read.
at::Tensor run(const Group& group, const Call& call, bool async);

// Copies a shard to the start of a byte tensor and zeroes the rest.
void fill_slot(const at::Tensor& slot, const at::Tensor& shard);

} // namespace fused_gather::staged
