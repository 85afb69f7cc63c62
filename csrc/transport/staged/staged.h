// The staged transport: the group's own collective on a staging buffer, and a row copy beside it.
#pragma once

#include "plan/graph_call.h"
#include "transport/transport.h"

namespace fused_gather::staged {

std::unique_ptr<Transport> make_transport(const Group& group);

// Raises if the ledger finds that this call, or an earlier one, does not fit the other ranks'.
void enter_call(const Group& group, at::DeviceType device, const GraphCall& call);

} // namespace fused_gather::staged
