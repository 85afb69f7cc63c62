// What one thread of the CUDA kernel does. Threads share nothing, so the tests can run this
// very code on the host.
//
// A thread owns aligned 16-byte vectors of the destination, so stores are whole and coalesced
// however short the rows are. It reads the two aligned source vectors that overlap each one and
// shifts them into place; its neighbour reads the second one too, so L1 serves that load.
#pragma once

#include <cstddef>

#include "row_copy/byte_map.h"

#ifdef __CUDA_ARCH__
#define FG_UNROLL _Pragma("unroll")
#define FG_NO_UNROLL _Pragma("unroll 1")
#else
#define FG_UNROLL
#define FG_NO_UNROLL
#endif

namespace fused_gather::kernel {

constexpr int kVectorBytes = 16;
constexpr int kWarpThreads = 32;
constexpr int kBlockThreads = 128;
// A thread issues this many independent loads before it uses the first.
constexpr int kThreadVectors = 4;
constexpr int kWarpStepBytes = kWarpThreads * kVectorBytes;
// The contiguous piece of the destination that one warp writes.
constexpr int kTileBytes = kWarpStepBytes * kThreadVectors;
constexpr int kBlockTiles = kBlockThreads / kWarpThreads;

struct alignas(kVectorBytes) Vector {
  uint32_t words[4];
};

// Sixteen bytes that start `shift` bytes into `low`.
struct Window {
  Vector low;
  Vector high;
  int shift;
};

FG_HOST_DEVICE int misalignment(const std::byte* base, int64_t offset = 0) {
  return static_cast<int>((reinterpret_cast<uintptr_t>(base) + offset) % kVectorBytes);
}

inline int64_t num_blocks(const std::byte* destination, int64_t bytes) {
  return ceil_div(misalignment(destination) + bytes, kBlockTiles * kTileBytes);
}

// Uses selects and constant indices: a run-time index would move the words to local memory.
FG_HOST_DEVICE Vector extract(const Window& window) {
  uint32_t words[8];
  FG_UNROLL
  for (int i = 0; i < 4; ++i) {
    words[i] = window.low.words[i];
    words[i + 4] = window.high.words[i];
  }
  FG_UNROLL
  for (int i = 0; i < 6; ++i) {
    words[i] = window.shift & 8 ? words[i + 2] : words[i];
  }
  FG_UNROLL
  for (int i = 0; i < 5; ++i) {
    words[i] = window.shift & 4 ? words[i + 1] : words[i];
  }
  Vector result;
  FG_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint64_t pair = uint64_t{words[i + 1]} << 32 | words[i];
    result.words[i] = static_cast<uint32_t>(pair >> (window.shift & 3) * 8);
  }
  return result;
}

// Bytes [0, count) of `head`, then the rest of `tail`.
FG_HOST_DEVICE Vector splice(const Vector& head, int count, const Vector& tail) {
  Vector result;
  FG_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int kept = count - 4 * i;
    const uint32_t mask = kept <= 0 ? 0 : kept >= 4 ? ~0u : (1u << kept * 8) - 1;
    result.words[i] = (head.words[i] & mask) | (tail.words[i] & ~mask);
  }
  return result;
}

// Memory supplies load<T>(address) and store(address, value) for Vector and std::byte.
template <typename Map, typename Memory>
class Thread {
 public:
  FG_HOST_DEVICE Thread(const Map& map, const std::byte* source, std::byte* destination)
      : map_(map), source_(source), destination_(destination) {}

  FG_HOST_DEVICE void run(int64_t block, int thread) const {
    const int64_t tile =
        (block * kBlockTiles + thread / kWarpThreads) * kTileBytes - misalignment(destination_);
    const int lane_offset = thread % kWarpThreads * kVectorBytes;
    if (tile < 0 || tile + kTileBytes > map_.destination_bytes()) {
      copy_edge_tile(tile + lane_offset);
      return;
    }
    const Run run = map_.locate(tile);
    if (run.bytes >= kTileBytes && is_loadable(run.source, kTileBytes)) {
      copy_plain_tile(tile + lane_offset, run.source + lane_offset);
    } else {
      copy_mixed_tile(tile + lane_offset);
    }
  }

 private:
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
      const Run run = map_.locate(position + i * kWarpStepBytes);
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
        const Run run = map_.locate(at);
        Memory::store(
            destination_ + at, run.source == Run::kPadding ? std::byte{} : load_byte(run.source));
      }
    }
  }

  // Fills bytes [filled, 16) of the vector at `position`, one run at a time.
  FG_HOST_DEVICE Vector complete(Vector vector, int filled, int64_t position) const {
    FG_NO_UNROLL
    while (filled < kVectorBytes) {
      const Run run = map_.locate(position + filled);
      int count = at_most(run.bytes, kVectorBytes - filled);
      Vector tail = {};
      if (is_loadable(run.source - filled, kVectorBytes)) {
        tail = extract(load_window(run.source - filled));
      } else if (run.source != Run::kPadding) {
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

  static FG_HOST_DEVICE int at_most(int64_t value, int limit) {
    return value < limit ? static_cast<int>(value) : limit;
  }

  const Map& map_;
  const std::byte* source_;
  std::byte* destination_;
};

} // namespace fused_gather::kernel
