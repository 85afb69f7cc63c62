// What the staged transport sends. Eager calls and compiled graphs both take it from here, so that
// they make the same call with the same bytes.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymIntArrayRef.h>

#include "plan/layout.h"

namespace fused_gather {

// The dtype in which a gather travels: its own where every backend takes that, and else bytes.
c10::ScalarType wire_dtype(c10::ScalarType dtype);

// Equal slots and one collective, unless a ragged split is cheaper with one for each rank.
Slots choose_slots(const Layout& layout, c10::Device device);

// Whether every shard's slot starts where the shard starts in the full tensor.
bool slots_are_in_place(const Layout& layout, Slots slots);

// Whether a gather's staging buffer can be its result as it is.
bool gathers_in_place(const Layout& layout, Slots slots);

// The same answers for torch.chunk's split of a shape that may be symbolic. They add no guard.
struct TracedStaging {
  c10::SymInt slot_numel;
  // The rows of each line that a slot has room for.
  c10::SymInt slot_rows;
  // No slot has padding, so these are the bytes that stock torch sends.
  bool is_unpadded;
  bool gathers_in_place;
};
TracedStaging trace_staging(
    c10::SymIntArrayRef full_shape, int64_t dim, int64_t item_bytes, int64_t num_ranks);

} // namespace fused_gather
