// Picks the kernel for a layout. The tests run this and the kernels' own code on the host.
//
// A kernel is a class that holds all of a launch's parameters. Each thread of each block calls
// run() once for each of kPhases, with a barrier between. Its Memory supplies
// - load<T>(address) and store(address, value), for Vector and std::byte, and
// - start_load(shared, address), which brings a Vector to shared memory by the next phase.
#pragma once

#include "row_copy/long_runs.h"
#include "row_copy/short_lines.h"
#include "row_copy/short_runs.h"

namespace fused_gather::kernel {

enum class Kind { kLongRuns, kShortRuns, kShortLines };

inline bool can_serve(Kind kind, const Layout& layout, Slots slots) {
  if (kind == Kind::kLongRuns) {
    return true;
  }
  // The others have 32-bit offsets, which run past the end by up to a block for each rank.
  constexpr int64_t kMostBytes = INT32_MAX - (16 << 20);
  constexpr int kMostRanks = 1024;
  const int64_t reach_bytes = std::max(
      slots.total_bytes(layout), layout.is_ragged() ? 0 : Slots::equal(layout).total_bytes(layout));
  if (reach_bytes > kMostBytes ||
      layout.num_ranks > (layout.is_ragged() ? kFewRanks : kMostRanks)) {
    return false;
  }
  return kind == Kind::kShortRuns ||
         (layout.num_ranks <= kFewRanks && layout.line_bytes() <= kLineTileBytes);
}

inline Kind choose(Direction direction, const Layout& layout, Slots slots) {
  // The limits are where the kernels crossed on an H200. `python -m bench.kernel` times each.
  const int64_t run_bytes = layout.line_bytes() / layout.num_ranks;
  const bool is_large = layout.full_bytes() >= (4 << 20);
  if (is_large && direction == Direction::kUnpack && run_bytes >= (8 << 10)) {
    return Kind::kLongRuns;
  }
  const bool is_large_pack = is_large && direction == Direction::kPack;
  const bool prefers_lines = run_bytes < (is_large_pack ? 256 : 32) && layout.line_bytes() <= 2048;
  if (prefers_lines && can_serve(Kind::kShortLines, layout, slots)) {
    return Kind::kShortLines;
  }
  return can_serve(Kind::kShortRuns, layout, slots) ? Kind::kShortRuns : Kind::kLongRuns;
}

// Calls visit with a kernel of a kind that can serve the layout, which is not empty.
template <typename Memory, int kMostRaggedRanks, typename Visit>
void with_kernel(
    Kind kind,
    Direction direction,
    const Layout& layout,
    Slots slots,
    const std::byte* source,
    std::byte* destination,
    Visit visit) {
  switch (kind) {
    case Kind::kLongRuns:
      return with_byte_map<int64_t, kMostRaggedRanks>(direction, layout, slots, [&](auto map) {
        visit(LongRuns<decltype(map), Memory>(map, source, destination));
      });
    case Kind::kShortRuns:
      return with_byte_map<int32_t, kFewRanks>(direction, layout, slots, [&](auto map) {
        visit(ShortRuns<decltype(map), Memory>(map, source, destination));
      });
    case Kind::kShortLines:
      return with_byte_map<int32_t, kFewRanks>(direction, layout, slots, [&](auto map) {
        visit(ShortLines<decltype(map), Memory>(map, source, destination));
      });
  }
}

} // namespace fused_gather::kernel
