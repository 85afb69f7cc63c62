// Runs the CUDA kernel's per-thread code on the host, over the whole launch grid.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <string>

#include "row_copy/kernel_thread.h"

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
};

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

void check_launch(const Case& c, Slots slots, Direction direction, int source_shift, int shift) {
  const bool packs = direction == Direction::kPack;
  current_case = "launch " + std::to_string(launches++) + (packs ? ", pack [" : ", unpack [") +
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
  with_byte_map(direction, c.layout, slots, [&]<typename Map>(const Map& map) {
    const kernel::Thread<Map, CheckedMemory> code(map, source.data, destination.data);
    const int64_t blocks = kernel::num_blocks(destination.data, map.destination_bytes());
    for (int64_t block = 0; block < blocks; ++block) {
      for (int thread = 0; thread < kernel::kBlockThreads; ++thread) {
        code.run(block, thread);
      }
    }
  });
  for (int64_t i = 0; i < destination.bytes; ++i) {
    require(CheckedMemory::writes[i] == 1, "not written", i);
    require(destination.data[i] == expected[i], "wrong value", i);
  }
  require(CheckedMemory::narrow_stores <= 30, "narrow stores away from the ends", 0);
}

void check_case(const Case& c, int source_shift, int shift) {
  if (c.layout.full_bytes() == 0) {
    return;
  }
  for (const Direction direction : {Direction::kUnpack, Direction::kPack}) {
    check_launch(c, Slots::equal(c.layout), direction, source_shift, shift);
    if (c.layout.is_ragged()) {
      check_launch(c, Slots::tight(), direction, source_shift, shift);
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
};

// Samples the blocks of a launch too large to hold, and checks them with plain division.
void check_huge(const Case& c, Direction direction, std::mt19937_64& random) {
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
  with_byte_map(direction, c.layout, Slots{slot}, [&]<typename Map>(const Map& map) {
    const kernel::Thread<Map, VirtualMemory> code(
        map, VirtualMemory::source, VirtualMemory::destination);
    const int64_t blocks = kernel::num_blocks(VirtualMemory::destination, map.destination_bytes());
    for (int sample = 0; sample < 100; ++sample) {
      const int64_t block = sample == 0 ? blocks - 1 : random() % blocks;
      VirtualMemory::stores.clear();
      for (int thread = 0; thread < kernel::kBlockThreads; ++thread) {
        code.run(block, thread);
      }
      constexpr int64_t kBlockBytes = kernel::kBlockTiles * kernel::kTileBytes;
      const int64_t bytes = std::min(kBlockBytes, map.destination_bytes() - block * kBlockBytes);
      require(std::ssize(VirtualMemory::stores) == bytes, "block incomplete", block * kBlockBytes);
      for (const auto& [at, value] : VirtualMemory::stores) {
        require(at / kBlockBytes == block && value == expected(at), "wrong value", at);
      }
    }
  });
}

// A reciprocal that is too coarse shows first around the largest multiples of its divisor.
void check_dividers(std::mt19937_64& random) {
  for (int shift = 0; shift < 63; ++shift) {
    const int64_t top = INT64_MAX >> shift;
    for (const int64_t divisor : {top, top / 2 + 1, top / 2 + 2, int64_t(1 + random() % top)}) {
      current_case = "division by " + std::to_string(divisor);
      const int64_t multiple = INT64_MAX - INT64_MAX % divisor;
      for (const int64_t value :
           {int64_t{0}, divisor - 1, divisor, multiple - 1, multiple, INT64_MAX}) {
        const auto [quotient, remainder] = Divider::of(divisor).divide(value);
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
  for (const Case& c :
       {chunked(1 << 22, 50257, 2, 8), chunked(3, (int64_t{1} << 35) + 1, 3, 3),
        chunked(int64_t{1} << 33, 7, 1, 2)}) {
    check_huge(c, Direction::kUnpack, random);
    check_huge(c, Direction::kPack, random);
  }
  check_dividers(random);
  std::printf("%lld launches\n", (long long)launches);
}
