// A layout as a function from a destination byte to its source, in a form that fits in a
// kernel's parameters and needs no division. Index is int32_t or int64_t, and holds any offset.
#pragma once

#include <limits>
#include <type_traits>

#include "layout.h"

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

FG_HOST_DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return (uint64_t{a} * b) >> 32;
#endif
}

FG_HOST_DEVICE uint64_t multiply_high(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return (static_cast<__uint128_t>(a) * b) >> 64;
#endif
}

// Divides non-negative numbers by multiplying with 2^(digits + shift) / divisor, rounded up.
// With 2^shift >= divisor that is exact (Granlund and Montgomery, 1994, theorem 4.2).
template <typename Index>
struct Divider {
  using Unsigned = std::make_unsigned_t<Index>;
  struct Result {
    Index quotient;
    Index remainder;
  };

  Index divisor;
  Unsigned reciprocal;
  int shift;

  static Divider of(Index divisor) {
    if (divisor == 0) {
      return {};
    }
    const int shift = divisor == 1 ? 0 : 64 - __builtin_clzll(divisor - 1);
    const __uint128_t scale = __uint128_t{1} << (std::numeric_limits<Index>::digits + shift);
    return {divisor, static_cast<Unsigned>((scale - 1) / divisor + 1), shift};
  }

  FG_HOST_DEVICE Result divide(Index value) const {
    const Index quotient = multiply_high(static_cast<Unsigned>(value) * 2, reciprocal) >> shift;
    return {quotient, value - quotient * divisor};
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

// A split says which bytes of a line each rank owns. torch.chunk's is arithmetic.
template <typename IndexType>
class ChunkSplit {
 public:
  using Index = IndexType;
  static constexpr bool kMayHaveTightSlots = false;

  explicit ChunkSplit(const Layout& layout)
      : line_bytes_(layout.line_bytes()),
        full_(Divider<Index>::of(layout.shard_rows(0) * layout.row_bytes)),
        partial_(Divider<Index>::of(line_bytes_ % full_.divisor)) {}

  // An empty shard may start past the line's end, and then has a negative width.
  FG_HOST_DEVICE Index start(int rank) const {
    return rank * full_.divisor;
  }
  FG_HOST_DEVICE Divider<Index> width(int rank) const {
    const Index left = line_bytes_ - start(rank);
    return left >= full_.divisor ? full_
                                 : Divider<Index>{left, partial_.reciprocal, partial_.shift};
  }
  FG_HOST_DEVICE int owner(Index column) const {
    return static_cast<int>(full_.divide(column).quotient);
  }

 private:
  Index line_bytes_;
  Divider<Index> full_;
  Divider<Index> partial_;
};

template <typename IndexType, int kCapacity>
class RaggedSplit {
 public:
  using Index = IndexType;
  static constexpr bool kMayHaveTightSlots = true;

  explicit RaggedSplit(const Layout& layout) : num_ranks_(layout.num_ranks) {
    for (int rank = 0; rank < num_ranks_; ++rank) {
      starts_[rank + 1] = layout.first_row(rank + 1) * layout.row_bytes;
      const auto width = Divider<Index>::of(starts_[rank + 1] - starts_[rank]);
      reciprocals_[rank] = width.reciprocal;
      shifts_[rank] = width.shift;
    }
  }

  FG_HOST_DEVICE Index start(int rank) const {
    return starts_[rank];
  }
  FG_HOST_DEVICE Divider<Index> width(int rank) const {
    return {starts_[rank + 1] - starts_[rank], reciprocals_[rank], shifts_[rank]};
  }
  FG_HOST_DEVICE int owner(Index column) const {
    return search_ranks(num_ranks_, column, [this](int rank) { return start(rank); });
  }

 private:
  int num_ranks_;
  Index starts_[kCapacity + 1] = {};
  std::make_unsigned_t<Index> reciprocals_[kCapacity] = {};
  uint8_t shifts_[kCapacity] = {};
};

template <Direction kDirection, typename Split>
class ByteMap {
 public:
  using Index = typename Split::Index;

  ByteMap(const Layout& layout, Slots slots)
      : outer_(layout.outer),
        num_ranks_(layout.num_ranks),
        line_(Divider<Index>::of(layout.line_bytes())),
        stride_(Divider<Index>::of(slots.stride_bytes)),
        staging_bytes_(slots.total_bytes(layout)),
        full_bytes_(layout.full_bytes()),
        split_(layout) {}

  FG_HOST_DEVICE Index source_bytes() const {
    return kDirection == Direction::kUnpack ? staging_bytes_ : full_bytes_;
  }
  FG_HOST_DEVICE Index destination_bytes() const {
    return kDirection == Direction::kUnpack ? full_bytes_ : staging_bytes_;
  }

  // The rest of the run that holds this destination byte.
  FG_HOST_DEVICE Run<Index> locate(Index position) const {
    if constexpr (kDirection == Direction::kUnpack) {
      const auto [line, column] = line_.divide(position);
      const int rank = split_.owner(column);
      const Index width = split_.width(rank).divisor;
      const Index within = column - split_.start(rank);
      return {slot_start(rank) + line * width + within, width - within};
    } else {
      const int rank = slot_owner(position);
      const Divider<Index> width = split_.width(rank);
      const Index offset = position - slot_start(rank);
      if (offset >= outer_ * width.divisor) {
        return {Run<Index>::kPadding, slot_start(rank + 1) - position};
      }
      const auto [line, within] = width.divide(offset);
      return {line * line_.divisor + split_.start(rank) + within, width.divisor - within};
    }
  }

 private:
  FG_HOST_DEVICE bool has_tight_slots() const {
    return Split::kMayHaveTightSlots && Slots{stride_.divisor}.is_tight();
  }
  FG_HOST_DEVICE Index slot_start(int rank) const {
    return has_tight_slots() ? Slots::tight_offset(rank, outer_ * split_.start(rank))
                             : rank * stride_.divisor;
  }
  FG_HOST_DEVICE int slot_owner(Index position) const {
    if (has_tight_slots()) {
      return search_ranks(num_ranks_, position, [this](int rank) { return slot_start(rank); });
    }
    return static_cast<int>(stride_.divide(position).quotient);
  }

  Index outer_;
  int num_ranks_;
  Divider<Index> line_;
  Divider<Index> stride_;
  Index staging_bytes_;
  Index full_bytes_;
  Split split_;
};

// Calls visit with the smallest ByteMap that describes a non-empty layout: a launch takes
// longer the more parameter bytes it has. Only a ragged layout may have tight slots.
template <typename Index, Direction kDirection, typename Visit>
void with_byte_map(const Layout& layout, Slots slots, Visit visit) {
  constexpr int kFewRanks = 32;
  if (!layout.is_ragged()) {
    visit(ByteMap<kDirection, ChunkSplit<Index>>(layout, slots));
  } else if (layout.num_ranks <= kFewRanks) {
    visit(ByteMap<kDirection, RaggedSplit<Index, kFewRanks>>(layout, slots));
  } else {
    visit(ByteMap<kDirection, RaggedSplit<Index, kMaxRaggedRanks>>(layout, slots));
  }
}

template <typename Index, typename Visit>
void with_byte_map(Direction direction, const Layout& layout, Slots slots, Visit visit) {
  if (direction == Direction::kUnpack) {
    with_byte_map<Index, Direction::kUnpack>(layout, slots, visit);
  } else {
    with_byte_map<Index, Direction::kPack>(layout, slots, visit);
  }
}

} // namespace fused_gather
