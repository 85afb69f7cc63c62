// Collectives on pieces of different lengths, one piece for each rank, with no padding.
#pragma once

#include "transport/group.h"

namespace fused_gather::staged {

// Sends each piece from its owner to all.
Works broadcast_pieces(const Group& group, const std::vector<at::Tensor>& pieces, bool async);

// Reduces each piece into its owner's copy of it. The other pieces may be overwritten.
Works reduce_pieces(
    const Group& group,
    const std::vector<at::Tensor>& pieces,
    const c10d::ReduceOp& op,
    bool async);

} // namespace fused_gather::staged
