// The 16-byte vectors that the kernels move, and how to shift and join them in registers.
#pragma once

#include <cstddef>

#include "plan/layout.h"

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

template <typename Index>
FG_HOST_DEVICE int at_most(Index value, int limit) {
  return value < limit ? static_cast<int>(value) : limit;
}

struct Span {
  int begin;
  int end;
};

// The part of a buffer that aligned vectors cover. Fewer than 16 bytes lie on each side of it.
FG_HOST_DEVICE Span whole_vectors(const std::byte* data, int bytes) {
  const int begin = at_most(-misalignment(data) & (kVectorBytes - 1), bytes);
  return {begin, begin + ((bytes - begin) & -kVectorBytes)};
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
    const int bits = at_most(count * 8 - i * 32, 32);
    const auto mask = static_cast<uint32_t>(~uint64_t{0} << (bits > 0 ? bits : 0));
    result.words[i] = (head.words[i] & ~mask) | (tail.words[i] & mask);
  }
  return result;
}

} // namespace fused_gather::kernel
