// Which bytes go where. Every transport, direction and device reads this one description.
//
// The full tensor is `outer` lines of `rows` rows of `row_bytes`. A rank's shard is a range of
// rows from every line, stored densely. A staging buffer holds one shard per slot.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace fused_gather {

// NCCL copies single bytes when a pointer is not aligned to this.
constexpr int64_t kSlotAlignBytes = 16;
// A ragged split travels in the kernel's parameters, which hold 32 KiB.
constexpr int kMaxRaggedRanks = 1024;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor != 0);
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct Layout {
  int64_t outer = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  int num_ranks = 1;
  // Each rank's first row, then `rows`. Empty for torch.chunk's split.
  std::vector<int64_t> first_rows;

  bool is_ragged() const {
    return !first_rows.empty();
  }
  int64_t first_row(int rank) const {
    return is_ragged() ? first_rows[rank] : std::min(rows, rank * ceil_div(rows, num_ranks));
  }
  int64_t shard_rows(int rank) const {
    return first_row(rank + 1) - first_row(rank);
  }
  int64_t shard_bytes(int rank) const {
    return outer * row_bytes * shard_rows(rank);
  }
  int64_t max_shard_bytes() const {
    int64_t most = shard_bytes(0);
    for (int rank = 1; is_ragged() && rank < num_ranks; ++rank) {
      most = std::max(most, shard_bytes(rank));
    }
    return most;
  }
  int64_t line_bytes() const {
    return rows * row_bytes;
  }
  int64_t full_bytes() const {
    return outer * line_bytes();
  }
  // Whether the full tensor is the shards' bytes end to end.
  bool is_concatenation() const {
    return outer == 1 || max_shard_bytes() == full_bytes();
  }

  // Calls visit(shard_offset, full_offset, bytes) for the contiguous runs that make up bytes
  // [begin, end) of a rank's shard.
  template <typename Visit>
  void for_each_run(int rank, int64_t begin, int64_t end, Visit visit) const {
    if (begin >= end) {
      return;
    }
    const int64_t width = shard_rows(rank) * row_bytes;
    const int64_t pitch = line_bytes();
    int64_t line_start = begin / width * pitch + first_row(rank) * row_bytes;
    for (int64_t column = begin % width; begin < end; column = 0, line_start += pitch) {
      const int64_t bytes = std::min(width - column, end - begin);
      visit(begin, line_start + column, bytes);
      begin += bytes;
    }
  }
};

#ifdef __CUDACC__
#define FG_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FG_HOST_DEVICE inline
#endif

// Where the shards lie in a staging buffer.
struct Slots {
  enum class Spacing {
    kEqual, // all as long as the longest shard, and aligned: for an all-gather or a reduce-scatter
    kTight, // aligned, and each about as long as its own shard; for ragged layouts only
    kExact, // end to end
  };
  Spacing spacing;
  // The distance between equal slots.
  int64_t stride_bytes = 0;

  static Slots equal(int64_t stride_bytes) {
    return {Spacing::kEqual, stride_bytes};
  }
  static Slots equal(const Layout& layout) {
    return equal(round_up(layout.max_shard_bytes(), kSlotAlignBytes));
  }
  static Slots tight() {
    return {Spacing::kTight};
  }
  static Slots exact() {
    return {Spacing::kExact};
  }

  bool is_tight() const {
    return spacing == Spacing::kTight;
  }
  // `bytes_before` is the size of all earlier shards. Tight slots round it down and add one
  // alignment unit a rank, so they never overlap and need no table of their own.
  template <typename Index>
  static FG_HOST_DEVICE Index tight_offset(int rank, Index bytes_before) {
    constexpr Index kUnit = kSlotAlignBytes;
    return (bytes_before & -kUnit) + rank * kUnit;
  }
  int64_t offset(const Layout& layout, int rank) const {
    const int64_t bytes_before = layout.outer * layout.row_bytes * layout.first_row(rank);
    switch (spacing) {
      case Spacing::kEqual:
        return rank * stride_bytes;
      case Spacing::kTight:
        return tight_offset(rank, bytes_before);
      case Spacing::kExact:
        break;
    }
    return bytes_before;
  }
  int64_t total_bytes(const Layout& layout) const {
    return offset(layout, layout.num_ranks);
  }
};

} // namespace fused_gather
