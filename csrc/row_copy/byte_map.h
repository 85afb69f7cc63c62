// A layout as a function from a destination byte to its source, in a form that fits in a
// kernel's parameters. Index is int32_t or int64_t, and holds any offset.
#pragma once

#include "row_copy/divider.h"

namespace fused_gather {

enum class Direction {
  kUnpack, // staging buffer to full tensor
  kPack,   // full tensor to staging buffer; padding becomes zero
};

// Consecutive destination bytes that come from consecutive source bytes, or are padding.
template <typename Index>
struct Run {
  static constexpr Index kPadding = -1;
  Index source;
  Index bytes;

  FG_HOST_DEVICE bool is_padding() const {
    return source == kPadding;
  }
};

// The last rank whose start(rank) is at most `position`.
template <typename Index, typename Start>
FG_HOST_DEVICE int search_ranks(int num_ranks, Index position, Start start) {
  int low = 0;
  for (int high = num_ranks; high - low > 1;) {
    const int middle = (low + high) >> 1;
    if (start(middle) <= position) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// A split says which bytes of a line each rank owns, and where its slot is. torch.chunk's is
// arithmetic.
template <typename IndexType>
class ChunkSplit {
 public:
  using Index = IndexType;

  ChunkSplit(const Layout& layout, Slots slots)
      : line_bytes_(layout.line_bytes()),
        full_(Divider<Index>::of(layout.shard_rows(0) * layout.row_bytes)),
        partial_(Reciprocal<Index>::of(line_bytes_ % full_.divisor)),
        // Exact slots are evenly spaced too, up to the buffer's end.
        stride_(Divider<Index>::of(slots.offset(layout, 1))) {}

  FG_HOST_DEVICE Index start(int rank) const {
    const Index unclamped = rank * full_.divisor;
    return unclamped < line_bytes_ ? unclamped : line_bytes_;
  }
  FG_HOST_DEVICE Divider<Index> width(int rank) const {
    const Index left = line_bytes_ - start(rank);
    return left >= full_.divisor ? full_ : Divider<Index>{left, partial_};
  }
  FG_HOST_DEVICE int owner(Index column) const {
    return static_cast<int>(full_.divide(column).quotient);
  }
  FG_HOST_DEVICE Index slot_start(int rank) const {
    return rank * stride_.divisor;
  }
  FG_HOST_DEVICE int slot_owner(Index position) const {
    return static_cast<int>(stride_.divide(position).quotient);
  }

 private:
  Index line_bytes_;
  Divider<Index> full_;
  Reciprocal<Index> partial_;
  Divider<Index> stride_;
};

template <typename IndexType, int kCapacity>
class RaggedSplit {
 public:
  using Index = IndexType;

  RaggedSplit(const Layout& layout, Slots slots)
      : num_ranks_(layout.num_ranks),
        spacing_(slots.spacing),
        outer_(layout.outer),
        stride_(Divider<Index>::of(slots.stride_bytes)) {
    for (int rank = 0; rank < num_ranks_; ++rank) {
      starts_[rank + 1] = layout.first_row(rank + 1) * layout.row_bytes;
      reciprocals_[rank] = Reciprocal<Index>::of(starts_[rank + 1] - starts_[rank]);
    }
  }

  FG_HOST_DEVICE Index start(int rank) const {
    return starts_[rank];
  }
  FG_HOST_DEVICE Divider<Index> width(int rank) const {
    return {starts_[rank + 1] - starts_[rank], reciprocals_[rank]};
  }
  FG_HOST_DEVICE int owner(Index column) const {
    return search_ranks(num_ranks_, column, [this](int rank) { return start(rank); });
  }
  FG_HOST_DEVICE Index slot_start(int rank) const {
    const Index bytes_before = outer_ * start(rank);
    return spacing_ == Slots::Spacing::kEqual   ? rank * stride_.divisor
           : spacing_ == Slots::Spacing::kTight ? Slots::tight_offset(rank, bytes_before)
                                                : bytes_before;
  }
  FG_HOST_DEVICE int slot_owner(Index position) const {
    if (spacing_ == Slots::Spacing::kEqual) {
      return static_cast<int>(stride_.divide(position).quotient);
    }
    return search_ranks(num_ranks_, position, [this](int rank) { return slot_start(rank); });
  }

 private:
  int num_ranks_;
  Slots::Spacing spacing_;
  Index outer_;
  Divider<Index> stride_;
  Index starts_[kCapacity + 1] = {};
  Reciprocal<Index> reciprocals_[kCapacity] = {};
};

template <Direction kDirection, typename Split>
struct ByteMap {
  using Index = typename Split::Index;
  static constexpr bool kPacks = kDirection == Direction::kPack;

  Index outer;
  int num_ranks;
  Divider<Index> line;
  Index staging_bytes;
  Index full_bytes;
  Split split;

  ByteMap(const Layout& layout, Slots slots)
      : outer(layout.outer),
        num_ranks(layout.num_ranks),
        line(Divider<Index>::of(layout.line_bytes())),
        staging_bytes(slots.total_bytes(layout)),
        full_bytes(layout.full_bytes()),
        split(layout, slots) {}

  FG_HOST_DEVICE Index source_bytes() const {
    return kPacks ? full_bytes : staging_bytes;
  }
  FG_HOST_DEVICE Index destination_bytes() const {
    return kPacks ? staging_bytes : full_bytes;
  }

  // The rest of the run that holds this destination byte.
  FG_HOST_DEVICE Run<Index> locate(Index position) const {
    if constexpr (kPacks) {
      const int rank = split.slot_owner(position);
      const Divider<Index> width = split.width(rank);
      const Index offset = position - split.slot_start(rank);
      if (offset >= outer * width.divisor) {
        return {Run<Index>::kPadding, split.slot_start(rank + 1) - position};
      }
      const auto [index, within] = width.divide(offset);
      return {index * line.divisor + split.start(rank) + within, width.divisor - within};
    } else {
      const auto [index, column] = line.divide(position);
      const int rank = split.owner(column);
      const Index width = split.width(rank).divisor;
      const Index within = column - split.start(rank);
      return {split.slot_start(rank) + index * width + within, width - within};
    }
  }
};

// A launch takes longer the more parameter bytes it has, so few ranks get a smaller table.
constexpr int kFewRanks = 32;

// Calls visit with the smallest ByteMap that describes a non-empty layout, which has at most
// kMostRanks if it is ragged.
template <typename Index, int kMostRanks, Direction kDirection, typename Visit>
void with_byte_map(const Layout& layout, Slots slots, Visit visit) {
  if (!layout.is_ragged()) {
    visit(ByteMap<kDirection, ChunkSplit<Index>>(layout, slots));
  } else if (layout.num_ranks <= kFewRanks) {
    visit(ByteMap<kDirection, RaggedSplit<Index, kFewRanks>>(layout, slots));
  } else {
    visit(ByteMap<kDirection, RaggedSplit<Index, kMostRanks>>(layout, slots));
  }
}

template <typename Index, int kMostRanks, typename Visit>
void with_byte_map(Direction direction, const Layout& layout, Slots slots, Visit visit) {
  if (direction == Direction::kUnpack) {
    with_byte_map<Index, kMostRanks, Direction::kUnpack>(layout, slots, visit);
  } else {
    with_byte_map<Index, kMostRanks, Direction::kPack>(layout, slots, visit);
  }
}

} // namespace fused_gather
