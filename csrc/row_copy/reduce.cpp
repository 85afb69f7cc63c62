#include "row_copy/reduce.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include <bit>
#include <type_traits>

#include "row_copy/row_copy.h"

// The loops below vectorise; the loader picks the widest version that the CPU runs.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FG_MULTIVERSIONED __attribute__((target_clones("avx2", "default")))
#else
#define FG_MULTIVERSIONED
#endif

namespace fused_gather {
namespace {

// Integers wrap, as they do in torch, but signed overflow would be undefined here.
template <typename T>
constexpr auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(value);
  } else {
    return value;
  }
}

// c10's conversion branches on NaN, which keeps the loop from vectorising.
template <typename T, typename Accumulator>
C10_ALWAYS_INLINE T round_to(Accumulator value) {
  if constexpr (std::is_same_v<T, at::BFloat16>) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return T(static_cast<uint16_t>(value == value ? nearest_even : 0x7fc0), T::from_bits());
  } else {
    return static_cast<T>(value);
  }
}

template <typename T, typename Combine>
FG_MULTIVERSIONED void reduce_range(
    c10::ArrayRef<const std::byte*> inputs,
    T* output,
    int64_t begin,
    int64_t end,
    bool average,
    Combine combine) {
  using Accumulator = at::opmath_type<T>;
  constexpr int64_t kBlock = 1024; // stays in L1
  Accumulator totals[kBlock];
  for (; begin < end; begin += kBlock) {
    const int64_t count = std::min(kBlock, end - begin);
    const T* first = reinterpret_cast<const T*>(inputs[0]) + begin;
    for (int64_t i = 0; i < count; ++i) {
      totals[i] = first[i];
    }
    for (const std::byte* input : inputs.slice(1)) {
      const T* next = reinterpret_cast<const T*>(input) + begin;
      for (int64_t i = 0; i < count; ++i) {
        totals[i] = combine(totals[i], static_cast<Accumulator>(next[i]));
      }
    }
    for (int64_t i = 0; average && i < count; ++i) {
      totals[i] /= static_cast<Accumulator>(inputs.size());
    }
    for (int64_t i = 0; i < count; ++i) {
      output[begin + i] = round_to<T>(totals[i]);
    }
  }
}

template <typename T>
void reduce_as(
    Reduction reduction, c10::ArrayRef<const std::byte*> inputs, T* output, int64_t count) {
  const auto run = [&](auto combine) {
    at::parallel_for(0, count, kCpuGrainBytes / sizeof(T), [&](int64_t begin, int64_t end) {
      reduce_range(inputs, output, begin, end, reduction == Reduction::kAvg, combine);
    });
  };
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kAvg:
      return run([](auto a, auto b) { return wrapping(a) + wrapping(b); });
    case Reduction::kProduct:
      return run([](auto a, auto b) { return wrapping(a) * wrapping(b); });
    case Reduction::kMin: // NaN wins, as in torch.minimum
      return run([](auto a, auto b) { return b < a || b != b ? b : a; });
    case Reduction::kMax:
      return run([](auto a, auto b) { return b > a || b != b ? b : a; });
  }
}

} // namespace

void reduce(
    Reduction reduction,
    at::ScalarType dtype,
    c10::ArrayRef<const std::byte*> inputs,
    std::byte* output,
    int64_t bytes) {
  AT_DISPATCH_ALL_TYPES_AND2(
      at::kHalf, at::kBFloat16, c10::toRealValueType(dtype), "fused_gather::reduce", [&] {
        reduce_as(reduction, inputs, reinterpret_cast<scalar_t*>(output), bytes / sizeof(scalar_t));
      });
}

} // namespace fused_gather
