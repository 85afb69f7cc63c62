// The staged transport: the group's own collective on a staging buffer, and a row copy beside it.
#pragma once

#include "transport/transport.h"

namespace fused_gather::staged {

std::unique_ptr<Transport> make_transport(const Group& group);

} // namespace fused_gather::staged
