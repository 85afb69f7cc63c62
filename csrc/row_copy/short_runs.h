// The usual kernel: runs of 16 bytes or more, and 32-bit offsets.
//
// A thread owns one aligned vector of the destination. Where runs are short many vectors span two
// of them, so it issues the loads of both before it uses any, and no load ever waits for another.
#pragma once

#include "row_copy/byte_map.h"
#include "row_copy/vector.h"

namespace fused_gather::kernel {

template <typename Map, typename Memory>
class ShortRuns {
 public:
  static constexpr int kBlockThreads = 128;
  // One vector a thread, at full occupancy, beat two and three at every shape that was timed.
  static constexpr int kResidentBlocks = 16;
  static constexpr int kSharedBytes = 0;
  static constexpr int kPhases = 1;

  ShortRuns(const Map& map, const std::byte* source, std::byte* destination)
      : map_(map),
        source_(source),
        destination_(destination),
        loadable_(whole_vectors(source, map.source_bytes())),
        storable_(whole_vectors(destination, map.destination_bytes())),
        stripes_(Divider<int>::of(Map::kPacks ? map.num_ranks : 1)),
        stripe_bytes_(round_up(ceil_div(map.destination_bytes(), stripes_.divisor), kBlockBytes)) {}

  int64_t num_blocks() const {
    return stripes_.divisor * (stripe_bytes_ / kBlockBytes) + 1;
  }

  FG_HOST_DEVICE void run(int /*phase*/, int block, int thread, std::byte* /*shared*/) const {
    if (block == 0) {
      copy_ends(thread);
      return;
    }
    const int at = storable_.begin + block_start(block - 1) + thread * kVectorBytes;
    if (at < storable_.end) {
      const Fetched fetched = fetch(at);
      Memory::store(destination_ + at, fetched.is_whole ? join(fetched) : collect_bytes(at));
    }
  }

 private:
  static constexpr int kBlockBytes = kBlockThreads * kVectorBytes;

  struct Fetched {
    Window head;
    Window tail;
    int head_bytes;
    // False if the vector spans a third run, or one that lies in the source's unaligned ends.
    bool is_whole;
  };

  // A pack's neighbouring blocks write different slots, and so read the same lines while L2 has
  // them. Otherwise a sector that two shards share would come from memory twice.
  FG_HOST_DEVICE int block_start(int block) const {
    if constexpr (Map::kPacks) {
      const auto [step, stripe] = stripes_.divide(block);
      return stripe * stripe_bytes_ + step * kBlockBytes;
    } else {
      return block * kBlockBytes;
    }
  }

  FG_HOST_DEVICE Fetched fetch(int position) const {
    Fetched result = {};
    const Run<int> head = map_.locate(position);
    const int count = result.head_bytes = at_most(head.bytes, kVectorBytes);
    result.is_whole = load_window(head, 0, count, result.head);
    if (count < kVectorBytes) {
      const Run<int> tail = map_.locate(position + count);
      result.is_whole &=
          tail.bytes >= kVectorBytes - count && load_window(tail, count, kVectorBytes, result.tail);
    }
    return result;
  }

  static FG_HOST_DEVICE Vector join(const Fetched& fetched) {
    const Vector head = extract(fetched.head);
    return fetched.head_bytes == kVectorBytes
               ? head
               : splice(head, fetched.head_bytes, extract(fetched.tail));
  }

  // Loads the vectors that put the run at bytes [begin, end) of a zeroed window, if it may.
  FG_HOST_DEVICE bool load_window(Run<int> run, int begin, int end, Window& window) const {
    if (run.source < loadable_.begin || run.source + (end - begin) > loadable_.end) {
      return Map::kPacks && run.is_padding();
    }
    window.shift = (run.source - begin - loadable_.begin) & (kVectorBytes - 1);
    const int low = run.source - begin - window.shift;
    if (window.shift + begin < kVectorBytes) {
      window.low = Memory::template load<Vector>(source_ + low);
    }
    if (window.shift + end > kVectorBytes) {
      window.high = Memory::template load<Vector>(source_ + (int64_t{low} + kVectorBytes));
    }
    return true;
  }

  FG_HOST_DEVICE std::byte source_of(int position) const {
    const Run<int> run = map_.locate(position);
    return Map::kPacks && run.is_padding() ? std::byte{}
                                           : Memory::template load<std::byte>(source_ + run.source);
  }

  FG_HOST_DEVICE Vector collect_bytes(int position) const {
    Vector result = {};
    FG_UNROLL
    for (int i = 0; i < kVectorBytes; ++i) {
      result.words[i / 4] |= static_cast<uint32_t>(source_of(position + i)) << i % 4 * 8;
    }
    return result;
  }

  // The bytes before the first whole vector and after the last, one for each thread.
  FG_HOST_DEVICE void copy_ends(int thread) const {
    const int at = thread < storable_.begin ? thread : thread - storable_.begin + storable_.end;
    if (at < map_.destination_bytes()) {
      Memory::store(destination_ + at, source_of(at));
    }
  }

  Map map_;
  const std::byte* source_;
  std::byte* destination_;
  Span loadable_;
  Span storable_;
  Divider<int> stripes_;
  int stripe_bytes_;
};

} // namespace fused_gather::kernel
