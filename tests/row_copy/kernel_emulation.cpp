// Runs each CUDA kernel's own code on the host, over the whole launch grid.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <random>
#include <string>

#include "row_copy/choice.h"

using namespace fused_gather;

namespace {

std::string current_case;

void require(bool condition, const char* what, int64_t where) {
  if (!condition) {
    std::fprintf(stderr, "%s at byte %lld of %s\n", what, (long long)where, current_case.c_str());
    std::exit(1);
  }
}

// Ends exactly where its allocation does, so that ASan sees any access beyond it.
struct Buffer {
  Buffer(int64_t bytes, int misalignment)
      : allocation(new std::byte[bytes + misalignment]),
        data(allocation.get() + misalignment),
        bytes(bytes) {
    require(kernel::misalignment(data) == misalignment, "unaligned allocator", 0);
  }
  std::unique_ptr<std::byte[]> allocation;
  std::byte* data;
  int64_t bytes;
};

// Real accesses, which the sanitizers check too, but ASan cannot see the bytes before an
// unaligned start.
struct CheckedMemory {
  static inline const Buffer* source;
  static inline const Buffer* destination;
  static inline std::vector<uint8_t> writes;
  static inline int64_t narrow_stores;

  template <typename T>
  static int64_t check(const Buffer& buffer, const std::byte* address) {
    const int64_t offset = address - buffer.data;
    require(offset >= 0 && offset + int64_t{sizeof(T)} <= buffer.bytes, "out of bounds", offset);
    require(reinterpret_cast<uintptr_t>(address) % sizeof(T) == 0, "misaligned", offset);
    return offset;
  }
  template <typename T>
  static T load(const std::byte* address) {
    check<T>(*source, address);
    return *reinterpret_cast<const T*>(address);
  }
  template <typename T>
  static void store(std::byte* address, const T& value) {
    const int64_t offset = check<T>(*destination, address);
    for (size_t i = 0; i < sizeof(T); ++i) {
      require(writes[offset + i]++ == 0, "written twice", offset);
    }
    narrow_stores += sizeof(T) == 1;
    *reinterpret_cast<T*>(address) = value;
  }
  static void start_load(std::byte* shared, const std::byte* address) {
    *reinterpret_cast<kernel::Vector*>(shared) = load<kernel::Vector>(address);
  }
};

constexpr kernel::Kind kKinds[] = {
    kernel::Kind::kLongRuns, kernel::Kind::kShortRuns, kernel::Kind::kShortLines};

// Odd blocks run their threads backwards, so that a result which needs an order within a phase is
// wrong in some block.
template <typename Kernel>
void run_block(const Kernel& code, int64_t block) {
  const Buffer shared(Kernel::kSharedBytes, 0);
  std::memset(shared.data, 0xa5, shared.bytes);
  for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    for (int i = 0; i < Kernel::kBlockThreads; ++i) {
      code.run(phase, block, block % 2 ? Kernel::kBlockThreads - 1 - i : i, shared.data);
    }
  }
}

struct Case {
  int64_t outer;
  int64_t row_bytes;
  std::vector<int64_t> sizes;
  Layout layout;
};

Case chunked(int64_t outer, int64_t rows, int64_t row_bytes, int num_ranks) {
  Case result{outer, row_bytes, {}, {outer, rows, row_bytes, num_ranks, {}}};
  for (int64_t left = rows; num_ranks > std::ssize(result.sizes); left -= result.sizes.back()) {
    result.sizes.push_back(std::min(left, (rows + num_ranks - 1) / num_ranks));
  }
  return result;
}

Case ragged(int64_t outer, std::vector<int64_t> sizes, int64_t row_bytes) {
  std::vector<int64_t> first_rows{0};
  std::partial_sum(sizes.begin(), sizes.end(), std::back_inserter(first_rows));
  const int num_ranks = static_cast<int>(sizes.size());
  return {outer, row_bytes, sizes, {outer, first_rows.back(), row_bytes, num_ranks, first_rows}};
}

// The reference: walks the full tensor in order, and appends to each rank's slot.
template <typename Visit>
void for_each_piece(const Case& c, Slots slots, Visit visit) {
  int64_t full = 0;
  for (int64_t line = 0; line < c.outer; ++line) {
    for (int rank = 0; rank < c.layout.num_ranks; ++rank) {
      const int64_t bytes = c.sizes[rank] * c.row_bytes;
      const int64_t staged = slots.offset(c.layout, rank) + line * bytes;
      require(staged + bytes <= slots.offset(c.layout, rank + 1), "slots overlap", staged);
      visit(full, staged, bytes);
      full += bytes;
    }
  }
}

int64_t launches = 0;
int64_t launches_of[std::size(kKinds)] = {};

void check_launch(
    kernel::Kind kind,
    const Case& c,
    Slots slots,
    Direction direction,
    int source_shift,
    int shift) {
  if (!kernel::can_serve(kind, c.layout, slots)) {
    return;
  }
  ++launches_of[static_cast<int>(kind)];
  const bool packs = direction == Direction::kPack;
  current_case = "launch " + std::to_string(launches++) + " of kernel " +
                 std::to_string(static_cast<int>(kind)) + (packs ? ", pack [" : ", unpack [") +
                 std::to_string(c.outer) + ", " + std::to_string(c.layout.rows) + ", " +
                 std::to_string(c.row_bytes) + "] over " + std::to_string(c.layout.num_ranks) +
                 " ranks, misaligned by " + std::to_string(source_shift) + " and " +
                 std::to_string(shift);
  const int64_t full_bytes = c.outer * c.layout.rows * c.row_bytes;
  const int64_t staging_bytes = slots.total_bytes(c.layout);
  const Buffer source(packs ? full_bytes : staging_bytes, source_shift);
  const Buffer destination(packs ? staging_bytes : full_bytes, shift);
  for (int64_t i = 0; i < source.bytes; ++i) {
    source.data[i] = static_cast<std::byte>((i + launches) * 2654435761u >> 13);
  }
  std::vector<std::byte> expected(destination.bytes);
  for_each_piece(c, slots, [&](int64_t full, int64_t staged, int64_t bytes) {
    std::memcpy(
        expected.data() + (packs ? staged : full), source.data + (packs ? full : staged), bytes);
  });

  CheckedMemory::source = &source;
  CheckedMemory::destination = &destination;
  CheckedMemory::writes.assign(destination.bytes, 0);
  CheckedMemory::narrow_stores = 0;
  kernel::with_kernel<CheckedMemory, kMaxRaggedRanks>(
      kind, direction, c.layout, slots, source.data, destination.data, [](const auto& code) {
        for (int64_t block = 0; block < code.num_blocks(); ++block) {
          run_block(code, block);
        }
      });
  for (int64_t i = 0; i < destination.bytes; ++i) {
    require(CheckedMemory::writes[i] == 1, "not written", i);
    require(destination.data[i] == expected[i], "wrong value", i);
  }
  // The kernel for short lines has two ends in each piece of each tile.
  require(
      kind == kernel::Kind::kShortLines || CheckedMemory::narrow_stores <= 30,
      "narrow stores away from the ends", 0);
}

void check_case(const Case& c, int source_shift, int shift) {
  if (c.layout.full_bytes() == 0) {
    return;
  }
  for (const kernel::Kind kind : kKinds) {
    for (const Direction direction : {Direction::kUnpack, Direction::kPack}) {
      check_launch(kind, c, Slots::equal(c.layout), direction, source_shift, shift);
      check_launch(kind, c, Slots::exact(), direction, source_shift, shift);
      if (c.layout.is_ragged()) {
        check_launch(kind, c, Slots::tight(), direction, source_shift, shift);
      }
    }
  }
}

// Memory that is only an address range: a byte's value follows from where it is.
struct VirtualMemory {
  static inline std::byte* const source = reinterpret_cast<std::byte*>(uintptr_t{1} << 44);
  static inline std::byte* const destination = reinterpret_cast<std::byte*>(uintptr_t{1} << 45);
  static inline std::vector<std::pair<int64_t, std::byte>> stores;

  static std::byte value_at(int64_t offset) {
    return static_cast<std::byte>(static_cast<uint64_t>(offset) * 0x9e3779b97f4a7c15 >> 56);
  }
  template <typename T>
  static T load(const std::byte* address) {
    T value;
    for (size_t i = 0; i < sizeof(T); ++i) {
      reinterpret_cast<std::byte*>(&value)[i] = value_at(address + i - source);
    }
    return value;
  }
  template <typename T>
  static void store(std::byte* address, const T& value) {
    for (size_t i = 0; i < sizeof(T); ++i) {
      stores.emplace_back(address + i - destination, reinterpret_cast<const std::byte*>(&value)[i]);
    }
  }
  static void start_load(std::byte* shared, const std::byte* address) {
    *reinterpret_cast<kernel::Vector*>(shared) = load<kernel::Vector>(address);
  }
};

// Samples the blocks of a launch too large to hold, and checks them with plain division.
void check_huge(kernel::Kind kind, const Case& c, Direction direction, std::mt19937_64& random) {
  current_case = "a huge launch";
  const int64_t slot = Slots::equal(c.layout).stride_bytes;
  const int64_t chunk = c.sizes[0] * c.row_bytes;
  const int64_t line = c.layout.line_bytes();
  const auto expected = [&](int64_t at) {
    if (direction == Direction::kUnpack) {
      const int64_t rank = at % line / chunk;
      const int64_t width = c.sizes[rank] * c.row_bytes;
      return VirtualMemory::value_at(rank * slot + at / line * width + at % line % chunk);
    }
    const int64_t rank = at / slot, offset = at % slot, width = c.sizes[rank] * c.row_bytes;
    return offset >= c.outer * width
               ? std::byte{}
               : VirtualMemory::value_at(offset / width * line + rank * chunk + offset % width);
  };
  const Slots slots = Slots::equal(slot);
  const int64_t end =
      direction == Direction::kPack ? slots.total_bytes(c.layout) : c.layout.full_bytes();
  require(kernel::can_serve(kind, c.layout, slots), "the wrong kernel", 0);
  kernel::with_kernel<VirtualMemory, kMaxRaggedRanks>(
      kind, direction, c.layout, slots, VirtualMemory::source, VirtualMemory::destination,
      [&](const auto& code) {
        const int64_t blocks = code.num_blocks();
        int64_t stored_bytes = 0;
        constexpr int kSamples = 100;
        for (int sample = 0; sample < kSamples; ++sample) {
          const int64_t block = sample == 0 ? blocks - 1 : random() % blocks;
          VirtualMemory::stores.clear();
          run_block(code, block);
          for (const auto& [at, value] : VirtualMemory::stores) {
            require(0 <= at && at < end && value == expected(at), "wrong value", at);
          }
          if (kind == kernel::Kind::kLongRuns) {
            constexpr int64_t kBlockBytes = 8 << 10;
            const int64_t first = block * kBlockBytes;
            const int64_t bytes = std::min(kBlockBytes, end - first);
            require(std::ssize(VirtualMemory::stores) == bytes, "block incomplete", first);
            for (const auto& [at, value] : VirtualMemory::stores) {
              require(at / kBlockBytes == block, "another block's byte", at);
            }
          }
          stored_bytes += std::ssize(VirtualMemory::stores);
        }
        require(stored_bytes > end / blocks * kSamples * 9 / 10, "blocks incomplete", 0);
      });
}

// A reciprocal that is too coarse shows first around the largest multiples of its divisor.
template <typename Index>
void check_dividers(std::mt19937_64& random) {
  constexpr Index kMax = std::numeric_limits<Index>::max();
  for (Index top = kMax; top > 0; top /= 2) {
    for (const Index divisor : {top, top / 2 + 1, top / 2 + 2, Index(1 + random() % top)}) {
      current_case = "division by " + std::to_string(divisor);
      const Index multiple = kMax - kMax % divisor;
      for (const Index value : {Index{0}, divisor - 1, divisor, multiple - 1, multiple, kMax}) {
        const auto [quotient, remainder] = Divider<Index>::of(divisor).divide(value);
        require(quotient == value / divisor && remainder == value % divisor, "inexact", value);
      }
    }
  }
}

} // namespace

int main() {
  std::mt19937_64 random(0);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };

  for (const Case& c :
       {chunked(1, 1, 1, 2), chunked(3, 7, 1, 3), chunked(700, 7, 1, 4), chunked(2, 5, 1601, 2),
        chunked(2, 5003, 2, 2), chunked(3, 9, 256, 8), ragged(2, {0, 2500, 1, 0, 33}, 2)}) {
    for (int source_shift = 0; source_shift < 16; ++source_shift) {
      for (int shift = 0; shift < 16; ++shift) {
        check_case(c, source_shift, shift);
      }
    }
  }
  for (const int num_ranks : {1, 2, 3, 4, 8}) {
    for (int64_t rows = 1; rows <= 20; ++rows) {
      for (const int64_t row_bytes : {1, 2, 3, 8, 15, 16, 17, 48, 130, 1024}) {
        check_case(chunked(1 + below(5), rows, row_bytes, num_ranks), below(16), below(16));
      }
    }
    check_case(chunked(5, 50257, 2, num_ranks), 0, 0);
  }
  check_case(chunked(3, 5000, 2, 4096), 0, 0);
  for (const int num_ranks : {1, 2, 5, 32, 33, kMaxRaggedRanks}) {
    for (int repeat = 0; repeat < 20; ++repeat) {
      std::vector<int64_t> sizes(num_ranks);
      for (int64_t& size : sizes) {
        size = below(3) == 0 ? 0 : below(2 + 3000 / num_ranks);
      }
      check_case(ragged(1 + below(4), sizes, 1 + below(9)), below(16), below(16));
    }
  }
  // Several tiles of short lines, at each width of unit.
  for (const int64_t row_bytes : {1, 2, 4, 8, 16}) {
    for (const int num_ranks : {2, 8, 32}) {
      for (const int64_t rows : {1, 7, 61, 500}) {
        const Case c = chunked(20000 / (rows * row_bytes) + 3, rows, row_bytes, num_ranks);
        check_case(c, 0, 0);
        check_case(c, row_bytes * below(16) % 16, row_bytes * below(16) % 16);
      }
    }
    check_case(ragged(3001 / row_bytes, {1, 0, 9, 2}, row_bytes), 0, 0);
  }
  for (const Direction direction : {Direction::kUnpack, Direction::kPack}) {
    for (const Case& c :
         {chunked(1 << 22, 50257, 2, 8), chunked(3, (int64_t{1} << 35) + 1, 3, 3),
          chunked(int64_t{1} << 33, 7, 1, 2)}) {
      check_huge(kernel::choose(direction, c.layout, Slots::equal(c.layout)), c, direction, random);
    }
    // Just within 32-bit offsets.
    for (const kernel::Kind kind : kKinds) {
      check_huge(kind, chunked(1'055'000, 1001, 2, 8), direction, random);
      check_huge(kind, chunked(266'000'000, 7, 1, 2), direction, random);
    }
  }
  check_dividers<int32_t>(random);
  check_dividers<int64_t>(random);
  for (const int64_t count : launches_of) {
    std::printf("%lld launches\n", (long long)count);
  }
}
