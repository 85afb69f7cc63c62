// The kernel for short lines, whose runs may be single bytes.
//
// A block takes a tile of whole lines. They are one piece of the full tensor and one piece of each
// slot, so global memory sees only contiguous vectors. The bytes change places in shared memory,
// where a thread keeps to one column and so looks up its owner once.
#pragma once

#include "row_copy/byte_map.h"
#include "row_copy/vector.h"

namespace fused_gather::kernel {

constexpr int kLineTileBytes = 16 << 10;

// For at most kFewRanks, and lines that fit in a tile.
template <typename Map, typename Memory>
class ShortLines {
  // In shared memory a piece is as misaligned as in global memory, which can take a vector more.
  static constexpr int kFullTileBytes = kLineTileBytes + kVectorBytes;
  static constexpr int kPieceGapBytes = 2 * kVectorBytes;

 public:
  static constexpr int kBlockThreads = 256;
  static constexpr int kSharedBytes = kFullTileBytes + kLineTileBytes + kFewRanks * kPieceGapBytes;
  static constexpr int kResidentBlocks = 1024 / kBlockThreads;
  static constexpr int kPhases = 3;

  ShortLines(const Map& map, const std::byte* source, std::byte* destination)
      : map_(map), source_(source), destination_(destination) {
    // A multiple of 32 lines keeps every piece on sector boundaries, if the first one is.
    tile_lines_ = kLineTileBytes / map.line.divisor;
    tile_lines_ -= tile_lines_ >= 32 ? tile_lines_ % 32 : 0;
    num_blocks_ = Divider<int>::of(ceil_div(map.outer, tile_lines_));

    int offsets = 8 | misalignment(source) | misalignment(destination) | map.line.divisor;
    for (int rank = 0; rank < map.num_ranks; ++rank) {
      offsets |= map.split.start(rank) | map.split.slot_start(rank);
    }
    unit_bytes_ = offsets & -offsets;
    line_units_ = Divider<int>::of(map.line.divisor / unit_bytes_);
    line_step_ = best_line_step(line_units_.divisor, tile_lines_);
  }

  int64_t num_blocks() const {
    return num_blocks_.divisor;
  }

  FG_HOST_DEVICE void run(int phase, int block, int thread, std::byte* shared) const {
    const int first_line = block * tile_lines_;
    const Tile tile = {first_line, at_most(map_.outer - first_line, tile_lines_)};
    if (phase == 1) {
      rearrange(tile, thread, shared);
      return;
    }
    const bool loads = phase == 0;
    if (loads == Map::kPacks) {
      move(loads, full_piece(tile), thread, kBlockThreads, shared);
      return;
    }
    const int lane = thread % kWarpThreads;
    for (int rank = thread / kWarpThreads; rank < map_.num_ranks; rank += kBlockWarps) {
      move(loads, slot_piece(tile, rank), lane, kWarpThreads, shared);
      if constexpr (Map::kPacks) {
        clear_padding(rank, block, lane);
      }
    }
  }

 private:
  static constexpr int kBlockWarps = kBlockThreads / kWarpThreads;

  // Threads take (line, column) pairs in rounds, and a round that is nearly empty costs a full one.
  static int best_line_step(int columns, int lines) {
    constexpr int kLookupCost = 16; // in copies of one unit
    const auto cost = [=](int step) {
      return ceil_div(step * columns, kBlockThreads) * (kLookupCost + ceil_div(lines, step));
    };
    int best = std::max(1, kBlockThreads / columns);
    for (int rounds = 2; rounds <= 3; ++rounds) {
      const int step = std::max(1, rounds * kBlockThreads / columns);
      best = cost(step) < cost(best) ? step : best;
    }
    return best;
  }

  struct Tile {
    int first_line;
    int lines;
  };
  // Offsets in global and in shared memory.
  struct Piece {
    int global;
    int shared;
    int bytes;
  };

  FG_HOST_DEVICE Piece full_piece(Tile tile) const {
    const int global = tile.first_line * map_.line.divisor;
    return {
        global, misalignment(Map::kPacks ? source_ : destination_, global),
        tile.lines * map_.line.divisor};
  }

  FG_HOST_DEVICE Piece slot_piece(Tile tile, int rank) const {
    const int width = map_.split.width(rank).divisor;
    const int global = slot_start(rank) + tile.first_line * width;
    const int aligned =
        (tile.lines * map_.split.start(rank) & -kVectorBytes) + rank * kPieceGapBytes;
    return {
        global,
        kFullTileBytes + aligned + misalignment(Map::kPacks ? destination_ : source_, global),
        tile.lines * width};
  }

  FG_HOST_DEVICE int slot_start(int rank) const {
    return at_most(map_.split.slot_start(rank), map_.staging_bytes);
  }

  // Deals a buffer out to `count` threads, a warp or more: its whole vectors, and its ends by byte.
  template <typename OnVector, typename OnByte>
  static FG_HOST_DEVICE void deal(
      const std::byte* data, int bytes, int index, int count, OnVector on_vector, OnByte on_byte) {
    const Span whole = whole_vectors(data, bytes);
    FG_NO_UNROLL
    for (int at = whole.begin + index * kVectorBytes; at < whole.end; at += count * kVectorBytes) {
      on_vector(at);
    }
    if (const int at = index < whole.begin ? index : index - whole.begin + whole.end; at < bytes) {
      on_byte(at);
    }
  }

  FG_HOST_DEVICE void move(bool loads, Piece piece, int index, int count, std::byte* shared) const {
    shared += piece.shared;
    if (loads) {
      const std::byte* from = source_ + piece.global;
      deal(
          from, piece.bytes, index, count,
          [&](int at) { Memory::start_load(shared + at, from + at); },
          [&](int at) { shared[at] = Memory::template load<std::byte>(from + at); });
    } else {
      std::byte* to = destination_ + piece.global;
      deal(
          to, piece.bytes, index, count,
          [&](int at) { Memory::store(to + at, *reinterpret_cast<const Vector*>(shared + at)); },
          [&](int at) { Memory::store(to + at, shared[at]); });
    }
  }

  // Each block clears an equal share of what follows the shard in its slot.
  FG_HOST_DEVICE void clear_padding(int rank, int block, int lane) const {
    const int begin = slot_start(rank) + map_.outer * map_.split.width(rank).divisor;
    const int bytes = slot_start(rank + 1) - begin;
    constexpr int kShareUnit = kWarpThreads * kVectorBytes;
    const int share = (num_blocks_.divide(bytes).quotient + kShareUnit) & -kShareUnit;
    if (const int64_t skipped = int64_t{block} * share; skipped < bytes) {
      std::byte* to = destination_ + begin + skipped;
      deal(
          to, at_most(bytes - skipped, share), lane, kWarpThreads,
          [&](int at) { Memory::store(to + at, Vector{}); },
          [&](int at) { Memory::store(to + at, std::byte{}); });
    }
  }

  FG_HOST_DEVICE void rearrange(Tile tile, int thread, std::byte* shared) const {
    FG_NO_UNROLL
    for (int index = thread; index < line_step_ * line_units_.divisor; index += kBlockThreads) {
      const auto [line, unit] = line_units_.divide(index);
      const int column = unit * unit_bytes_;
      const int rank = map_.split.owner(column);
      const int width = map_.split.width(rank).divisor;
      const Column full = {shared + full_piece(tile).shared + column, map_.line.divisor};
      const Column slot = {
          shared + slot_piece(tile, rank).shared + column - map_.split.start(rank), width};
      const Column from = Map::kPacks ? full : slot;
      const Column to = Map::kPacks ? slot : full;
      if (unit_bytes_ == 1) {
        copy_column<uint8_t>(from, to, line, tile.lines);
      } else if (unit_bytes_ == 2) {
        copy_column<uint16_t>(from, to, line, tile.lines);
      } else if (unit_bytes_ == 4) {
        copy_column<uint32_t>(from, to, line, tile.lines);
      } else {
        copy_column<uint64_t>(from, to, line, tile.lines);
      }
    }
  }

  struct Column {
    std::byte* top;
    int pitch;

    template <typename Unit>
    FG_HOST_DEVICE Unit& at(int line) const {
      return *reinterpret_cast<Unit*>(top + line * pitch);
    }
  };

  template <typename Unit>
  FG_HOST_DEVICE void copy_column(Column from, Column to, int line, int lines) const {
    // The compiler cannot tell that the two do not overlap, so would wait for each load in turn.
    constexpr int kBatch = 4;
    FG_NO_UNROLL
    for (; line + (kBatch - 1) * line_step_ < lines; line += kBatch * line_step_) {
      Unit units[kBatch];
      FG_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        units[i] = from.template at<Unit>(line + i * line_step_);
      }
      FG_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        to.template at<Unit>(line + i * line_step_) = units[i];
      }
    }
    FG_NO_UNROLL
    for (; line < lines; line += line_step_) {
      to.template at<Unit>(line) = from.template at<Unit>(line);
    }
  }

  Map map_;
  const std::byte* source_;
  std::byte* destination_;
  int tile_lines_;
  Divider<int> num_blocks_;
  // The widest access, up to 8 bytes, that every run is aligned to on both sides.
  int unit_bytes_;
  Divider<int> line_units_;
  // The block rearranges this many lines at once.
  int line_step_;
};

} // namespace fused_gather::kernel
