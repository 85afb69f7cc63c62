// A layout as a function from a destination byte to its source, in a form that fits in a
// kernel's parameters and needs no division.
#pragma once

#include "layout.h"

namespace fused_gather {

enum class Direction {
  kUnpack, // staging buffer to full tensor
  kPack,   // full tensor to staging buffer; padding becomes zero
};

// Consecutive destination bytes that come from consecutive source bytes, or are padding.
struct Run {
  static constexpr int64_t kPadding = -1;
  int64_t source;
  int64_t bytes;
};

// Divides non-negative numbers by multiplying with floor((2^64 - 1) / divisor). That falls
// short of the quotient by at most one.
struct Divider {
  struct Result {
    int64_t quotient;
    int64_t remainder;
  };

  int64_t divisor;
  uint64_t reciprocal;

  static Divider of(int64_t divisor) {
    return {divisor, divisor == 0 ? 0 : UINT64_MAX / divisor};
  }

  FG_HOST_DEVICE Result divide(int64_t value) const {
#ifdef __CUDA_ARCH__
    const int64_t quotient = __umul64hi(value, reciprocal);
#else
    const int64_t quotient = (static_cast<__uint128_t>(value) * reciprocal) >> 64;
#endif
    const int64_t remainder = value - quotient * divisor;
    return remainder < divisor ? Result{quotient, remainder}
                               : Result{quotient + 1, remainder - divisor};
  }
};

// The last rank whose start(rank) is at most `position`.
template <typename Start>
FG_HOST_DEVICE int search_ranks(int num_ranks, int64_t position, Start start) {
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

// A split says which bytes of a line each rank owns. torch.chunk's is arithmetic.
class ChunkSplit {
 public:
  explicit ChunkSplit(const Layout& layout)
      : line_bytes_(layout.line_bytes()),
        full_(Divider::of(layout.shard_rows(0) * layout.row_bytes)),
        partial_(Divider::of(line_bytes_ % full_.divisor)) {}

  FG_HOST_DEVICE int64_t start(int rank) const {
    const int64_t unclamped = rank * full_.divisor;
    return unclamped < line_bytes_ ? unclamped : line_bytes_;
  }
  FG_HOST_DEVICE Divider width(int rank) const {
    const int64_t left = line_bytes_ - start(rank);
    return left >= full_.divisor ? full_ : Divider{left, partial_.reciprocal};
  }
  FG_HOST_DEVICE int owner(int64_t column) const {
    return static_cast<int>(full_.divide(column).quotient);
  }

 private:
  int64_t line_bytes_;
  Divider full_;
  Divider partial_;
};

template <int kCapacity>
class RaggedSplit {
 public:
  explicit RaggedSplit(const Layout& layout) : num_ranks_(layout.num_ranks) {
    for (int rank = 0; rank < num_ranks_; ++rank) {
      starts_[rank + 1] = layout.first_row(rank + 1) * layout.row_bytes;
      reciprocals_[rank] = Divider::of(starts_[rank + 1] - starts_[rank]).reciprocal;
    }
  }

  FG_HOST_DEVICE int64_t start(int rank) const {
    return starts_[rank];
  }
  FG_HOST_DEVICE Divider width(int rank) const {
    return {starts_[rank + 1] - starts_[rank], reciprocals_[rank]};
  }
  FG_HOST_DEVICE int owner(int64_t column) const {
    return search_ranks(num_ranks_, column, [this](int rank) { return start(rank); });
  }

 private:
  int num_ranks_;
  int64_t starts_[kCapacity + 1] = {};
  uint64_t reciprocals_[kCapacity] = {};
};

template <Direction kDirection, typename Split>
class ByteMap {
 public:
  ByteMap(const Layout& layout, Slots slots)
      : outer_(layout.outer),
        num_ranks_(layout.num_ranks),
        line_(Divider::of(layout.line_bytes())),
        stride_(Divider::of(slots.stride_bytes)),
        staging_bytes_(slots.total_bytes(layout)),
        full_bytes_(layout.full_bytes()),
        split_(layout) {}

  FG_HOST_DEVICE int64_t source_bytes() const {
    return kDirection == Direction::kUnpack ? staging_bytes_ : full_bytes_;
  }
  FG_HOST_DEVICE int64_t destination_bytes() const {
    return kDirection == Direction::kUnpack ? full_bytes_ : staging_bytes_;
  }

  // The rest of the run that holds this destination byte.
  FG_HOST_DEVICE Run locate(int64_t position) const {
    if constexpr (kDirection == Direction::kUnpack) {
      const auto [line, column] = line_.divide(position);
      const int rank = split_.owner(column);
      const int64_t width = split_.width(rank).divisor;
      const int64_t within = column - split_.start(rank);
      return {slot_start(rank) + line * width + within, width - within};
    } else {
      const int rank = slot_owner(position);
      const Divider width = split_.width(rank);
      const int64_t offset = position - slot_start(rank);
      if (offset >= outer_ * width.divisor) {
        return {Run::kPadding, slot_start(rank + 1) - position};
      }
      const auto [line, within] = width.divide(offset);
      return {line * line_.divisor + split_.start(rank) + within, width.divisor - within};
    }
  }

 private:
  FG_HOST_DEVICE int64_t slot_start(int rank) const {
    return Slots{stride_.divisor}.offset(rank, outer_ * split_.start(rank));
  }
  FG_HOST_DEVICE int slot_owner(int64_t position) const {
    if (Slots{stride_.divisor}.is_tight()) {
      return search_ranks(num_ranks_, position, [this](int rank) { return slot_start(rank); });
    }
    return static_cast<int>(stride_.divide(position).quotient);
  }

  int64_t outer_;
  int num_ranks_;
  Divider line_;
  Divider stride_;
  int64_t staging_bytes_;
  int64_t full_bytes_;
  Split split_;
};

// Calls visit with the smallest ByteMap that describes a non-empty layout: a launch takes
// longer the more parameter bytes it has.
template <Direction kDirection, typename Visit>
void with_byte_map(const Layout& layout, Slots slots, Visit visit) {
  constexpr int kFewRanks = 32;
  if (!layout.is_ragged()) {
    visit(ByteMap<kDirection, ChunkSplit>(layout, slots));
  } else if (layout.num_ranks <= kFewRanks) {
    visit(ByteMap<kDirection, RaggedSplit<kFewRanks>>(layout, slots));
  } else {
    visit(ByteMap<kDirection, RaggedSplit<kMaxRaggedRanks>>(layout, slots));
  }
}

template <typename Visit>
void with_byte_map(Direction direction, const Layout& layout, Slots slots, Visit visit) {
  if (direction == Direction::kUnpack) {
    with_byte_map<Direction::kUnpack>(layout, slots, visit);
  } else {
    with_byte_map<Direction::kPack>(layout, slots, visit);
  }
}

} // namespace fused_gather
