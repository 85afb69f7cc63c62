// Division of non-negative numbers by a divisor that the host knows. GPUs have no such instruction.
#pragma once

#include "plan/layout.h"

namespace fused_gather {

template <typename Index>
struct Division {
  Index quotient;
  Index remainder;
};

template <typename Index>
struct Reciprocal;

// floor((2^64 - 1) / divisor). Its quotient falls short by at most one.
template <>
struct Reciprocal<int64_t> {
  uint64_t factor;

  static Reciprocal of(int64_t divisor) {
    return {divisor == 0 ? 0 : UINT64_MAX / divisor};
  }

  FG_HOST_DEVICE Division<int64_t> divide(int64_t value, int64_t divisor) const {
#ifdef __CUDA_ARCH__
    const int64_t quotient = __umul64hi(value, factor);
#else
    const int64_t quotient = (static_cast<__uint128_t>(value) * factor) >> 64;
#endif
    const int64_t remainder = value - quotient * divisor;
    return remainder < divisor ? Division<int64_t>{quotient, remainder}
                               : Division<int64_t>{quotient + 1, remainder - divisor};
  }
};

// 2^(31 + shift) / divisor, rounded up. With 2^shift >= divisor its quotient is exact (Granlund
// and Montgomery, 1994, theorem 4.2).
template <>
struct Reciprocal<int32_t> {
  uint32_t factor;
  int shift;

  static Reciprocal of(int32_t divisor) {
    if (divisor == 0) {
      return {};
    }
    const int shift = divisor == 1 ? 0 : 32 - __builtin_clz(divisor - 1);
    return {static_cast<uint32_t>(ceil_div(int64_t{1} << (31 + shift), divisor)), shift};
  }

  FG_HOST_DEVICE Division<int32_t> divide(int32_t value, int32_t divisor) const {
    const uint32_t doubled = static_cast<uint32_t>(value) * 2;
#ifdef __CUDA_ARCH__
    const int32_t quotient = __umulhi(doubled, factor) >> shift;
#else
    const int32_t quotient = uint64_t{doubled} * factor >> 32 >> shift;
#endif
    return {quotient, value - quotient * divisor};
  }
};

template <typename Index>
struct Divider {
  Index divisor;
  Reciprocal<Index> reciprocal;

  static Divider of(Index divisor) {
    return {divisor, Reciprocal<Index>::of(divisor)};
  }

  FG_HOST_DEVICE Division<Index> divide(Index value) const {
    return reciprocal.divide(value, divisor);
  }
};

} // namespace fused_gather
