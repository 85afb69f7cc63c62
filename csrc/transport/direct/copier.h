// memcpy that can stream: write past the cache, straight to memory. No torch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace fused_gather::direct {

// Only x86 streams. Its streaming stores are not ordered by a later release, so the destructor
// fences them: a Copier must end, on the thread that used it, before its bytes are published.
class Copier {
 public:
  explicit Copier(bool streaming) : streaming_(streaming) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  ~Copier() {
#ifdef __SSE2__
    if (streaming_) {
      _mm_sfence();
    }
#endif
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) const {
    int64_t at = 0;
#ifdef __SSE2__
    // Whole cache lines only: streaming part of one is slower than caching it.
    constexpr int64_t kLineBytes = 64;
    if (streaming_ && bytes >= 2 * kLineBytes) {
      at = -reinterpret_cast<intptr_t>(to) & (kLineBytes - 1);
      std::memcpy(to, from, at);
      for (; at + kLineBytes <= bytes; at += kLineBytes) {
        const auto* source = reinterpret_cast<const __m128i*>(from + at);
        auto* line = reinterpret_cast<__m128i*>(to + at);
        for (size_t i = 0; i < kLineBytes / sizeof(__m128i); ++i) {
          _mm_stream_si128(line + i, _mm_loadu_si128(source + i));
        }
      }
    }
#endif
    std::memcpy(to + at, from + at, bytes - at);
  }

 private:
  [[maybe_unused]] const bool streaming_;
};

} // namespace fused_gather::direct
