#include "row_copy/kernel.h"

#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <climits>
#include <type_traits>

#include "row_copy/choice.h"

namespace fused_gather::kernel {
namespace {

// A ragged split travels in the kernel's parameters, which held only 4 KiB before CUDA 12.1.
constexpr int kMostRaggedRanks = CUDART_VERSION >= 12010 ? kMaxRaggedRanks : 240;

struct GlobalMemory {
  template <typename T>
  static __device__ __forceinline__ T load(const std::byte* address) {
    if constexpr (std::is_same_v<T, Vector>) {
      const uint4 value = __ldg(reinterpret_cast<const uint4*>(address));
      return {{value.x, value.y, value.z, value.w}};
    } else {
      return std::byte{__ldg(reinterpret_cast<const unsigned char*>(address))};
    }
  }

  template <typename T>
  static __device__ __forceinline__ void store(std::byte* address, const T& value) {
    *reinterpret_cast<T*>(address) = value;
  }

  static __device__ __forceinline__ void start_load(std::byte* shared, const std::byte* address) {
    __pipeline_memcpy_async(shared, address, kVectorBytes);
  }
};

// Only the data-centre GPUs hold 2,048 threads on a multiprocessor. ptxas refuses a bound too high.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000 || __CUDA_ARCH__ == 1030
constexpr int kMostResidentThreads = 2048;
#else
constexpr int kMostResidentThreads = 1024;
#endif
template <typename Kernel>
constexpr int kResidentBlocks =
    std::min(Kernel::kResidentBlocks, kMostResidentThreads / Kernel::kBlockThreads);

// __grid_constant__ lets threads index a ragged split's table without a copy in local memory.
template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kBlockThreads, kResidentBlocks<Kernel>)
    row_copy_kernel(const __grid_constant__ Kernel kernel) {
  extern __shared__ Vector shared[];
  FG_UNROLL
  for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    if (phase > 0) {
      __pipeline_commit();
      __pipeline_wait_prior(0);
      __syncthreads();
    }
    kernel.run(phase, blockIdx.x, threadIdx.x, reinterpret_cast<std::byte*>(shared));
  }
}

} // namespace

bool takes(const Layout& layout) {
  return !layout.is_ragged() || layout.num_ranks <= kMostRaggedRanks;
}

cudaError_t launch(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const std::byte* source,
    std::byte* destination,
    std::optional<int> forced_kind,
    cudaStream_t stream) {
  const bool is_forced = forced_kind && can_serve(Kind{*forced_kind}, layout, slots);
  const Kind kind = is_forced ? Kind{*forced_kind} : choose(direction, layout, slots);
  cudaError_t status = cudaErrorInvalidConfiguration;
  with_kernel<GlobalMemory, kMostRaggedRanks>(
      kind, direction, layout, slots, source, destination, [&](const auto& kernel) {
        using Kernel = std::decay_t<decltype(kernel)>;
        if (const int64_t blocks = kernel.num_blocks(); blocks <= INT_MAX) { // 16 TiB
          row_copy_kernel<<<blocks, Kernel::kBlockThreads, Kernel::kSharedBytes, stream>>>(kernel);
          status = cudaGetLastError();
        }
      });
  return status;
}

} // namespace fused_gather::kernel
