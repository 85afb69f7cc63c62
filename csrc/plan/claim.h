// What a rank tells its peers of its call, so that all can see whether the calls fit. No torch.
#pragma once

#include <cstdint>

namespace fused_gather {

struct Claim {
  // A hash of everything that must be equal on all ranks. 0 for an invalid call.
  uint64_t digest = 0;
  // For what may differ but must pair up: hashes of what this rank sends, less those of what it
  // expects. They add up to 0 over the ranks.
  uint64_t balance = 0;
  // The most that this rank sends to any one peer.
  int64_t largest_piece_bytes = 0;
};

} // namespace fused_gather
