// The direct transport: same-host CPU ranks stream their valid rows through shared memory.
#pragma once

#include "transport/transport.h"

namespace fused_gather::direct {

// Null, or an error if `required`, where the ranks cannot share memory. A group's first call is a
// collective.
std::unique_ptr<Transport> connect(const Group& group, bool required);

} // namespace fused_gather::direct
