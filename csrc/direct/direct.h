// The direct transport: same-host CPU ranks stream their valid rows through shared memory.
#pragma once

#include "call.h"
#include "direct/connection.h"

namespace fused_gather::direct {

// Returns when the result is complete.
at::Tensor run(const Group& group, Connection& connection, const Call& call);

} // namespace fused_gather::direct
