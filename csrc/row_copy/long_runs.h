// The kernel that serves any layout, with 64-bit offsets. It is fast where runs are long.
//
// A thread owns aligned 16-byte vectors of the destination, so stores are whole and coalesced
// however short the rows are. It reads the two aligned source vectors that overlap each one and
// shifts them into place; its neighbour reads the second one too, so L1 serves that load.
#pragma once

#include "row_copy/byte_map.h"
#include "row_copy/vector.h"

namespace fused_gather::kernel {

template <typename Map, typename Memory>
class LongRuns {
 public:
  static constexpr int kBlockThreads = 128;
  // Seven blocks keep 56 KiB of loads in flight on a multiprocessor; eight would spill registers.
  static constexpr int kResidentBlocks = 7;
  static constexpr int kSharedBytes = 0;
  static constexpr int kPhases = 1;

  LongRuns(const Map& map, const std::byte* source, std::byte* destination)
      : map_(map), source_(source), destination_(destination) {}

  int64_t num_blocks() const {
    return ceil_div(
        misalignment(destination_) + map_.destination_bytes(), kBlockTiles * kTileBytes);
  }

  FG_HOST_DEVICE void run(int /*phase*/, int64_t block, int thread, std::byte* /*shared*/) const {
    const int64_t tile =
        (block * kBlockTiles + thread / kWarpThreads) * kTileBytes - misalignment(destination_);
    const int lane_offset = thread % kWarpThreads * kVectorBytes;
    if (tile < 0 || tile + kTileBytes > map_.destination_bytes()) {
      copy_edge_tile(tile + lane_offset);
      return;
    }
    const Run<int64_t> run = map_.locate(tile);
    if (run.bytes >= kTileBytes && is_loadable(run.source, kTileBytes)) {
      copy_plain_tile(tile + lane_offset, run.source + lane_offset);
    } else {
      copy_mixed_tile(tile + lane_offset);
    }
  }

 private:
  // A thread issues this many independent loads before it uses the first.
  static constexpr int kThreadVectors = 4;
  static constexpr int kWarpStepBytes = kWarpThreads * kVectorBytes;
  // The contiguous piece of the destination that one warp writes.
  static constexpr int kTileBytes = kWarpStepBytes * kThreadVectors;
  static constexpr int kBlockTiles = kBlockThreads / kWarpThreads;

  // A tile inside one run: the common case for long rows, with no further address arithmetic.
  FG_HOST_DEVICE void copy_plain_tile(int64_t position, int64_t source) const {
    Window windows[kThreadVectors];
    FG_UNROLL
    for (int i = 0; i < kThreadVectors; ++i) {
      windows[i] = load_window(source + i * kWarpStepBytes);
    }
    FG_UNROLL
    for (int i = 0; i < kThreadVectors; ++i) {
      Memory::store(destination_ + position + i * kWarpStepBytes, extract(windows[i]));
    }
  }

  // A tile of several runs. Each vector's first run is in flight before any is completed.
  FG_HOST_DEVICE void copy_mixed_tile(int64_t position) const {
    Window windows[kThreadVectors] = {};
    int filled[kThreadVectors] = {};
    FG_UNROLL
    for (int i = 0; i < kThreadVectors; ++i) {
      const Run<int64_t> run = map_.locate(position + i * kWarpStepBytes);
      if (is_loadable(run.source, kVectorBytes)) {
        windows[i] = load_window(run.source);
        filled[i] = at_most(run.bytes, kVectorBytes);
      }
    }
    FG_UNROLL
    for (int i = 0; i < kThreadVectors; ++i) {
      const int64_t at = position + i * kWarpStepBytes;
      Memory::store(destination_ + at, complete(extract(windows[i]), filled[i], at));
    }
  }

  // The first or last tile, whose vectors may stick out of the destination.
  FG_HOST_DEVICE void copy_edge_tile(int64_t position) const {
    const int64_t end = map_.destination_bytes();
    FG_NO_UNROLL
    for (int i = 0; i < kThreadVectors && position < end; ++i, position += kWarpStepBytes) {
      if (position >= 0 && position + kVectorBytes <= end) {
        Memory::store(destination_ + position, complete(Vector{}, 0, position));
        continue;
      }
      FG_NO_UNROLL
      for (int64_t at = position < 0 ? 0 : position; at < position + kVectorBytes && at < end;
           ++at) {
        const Run<int64_t> run = map_.locate(at);
        Memory::store(destination_ + at, run.is_padding() ? std::byte{} : load_byte(run.source));
      }
    }
  }

  // Fills bytes [filled, 16) of the vector at `position`, one run at a time.
  FG_HOST_DEVICE Vector complete(Vector vector, int filled, int64_t position) const {
    FG_NO_UNROLL
    while (filled < kVectorBytes) {
      const Run<int64_t> run = map_.locate(position + filled);
      int count = at_most(run.bytes, kVectorBytes - filled);
      Vector tail = {};
      if (is_loadable(run.source - filled, kVectorBytes)) {
        tail = extract(load_window(run.source - filled));
      } else if (!run.is_padding()) {
        // A vector here would stick out of the source.
        const uint32_t word = static_cast<uint32_t>(load_byte(run.source)) * 0x01010101u;
        tail = {{word, word, word, word}};
        count = 1;
      }
      vector = splice(vector, filled, tail);
      filled += count;
    }
    return vector;
  }

  // Whether the aligned vectors around these bytes lie inside the source. False for padding.
  FG_HOST_DEVICE bool is_loadable(int64_t offset, int bytes) const {
    const int shift = misalignment(source_, offset);
    const int64_t first = offset - shift;
    return first >= 0 && first + bytes + (shift ? kVectorBytes : 0) <= map_.source_bytes();
  }

  FG_HOST_DEVICE Window load_window(int64_t offset) const {
    const int shift = misalignment(source_, offset);
    const std::byte* first = source_ + (offset - shift);
    return {
        Memory::template load<Vector>(first),
        shift ? Memory::template load<Vector>(first + kVectorBytes) : Vector{}, shift};
  }

  FG_HOST_DEVICE std::byte load_byte(int64_t offset) const {
    return Memory::template load<std::byte>(source_ + offset);
  }

  Map map_;
  const std::byte* source_;
  std::byte* destination_;
};

} // namespace fused_gather::kernel
