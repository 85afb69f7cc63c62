#include "row_copy/kernel.h"

#include <climits>
#include <type_traits>

#include "row_copy/kernel_thread.h"

namespace fused_gather::kernel {
namespace {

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
};

// Seven blocks keep 56 KiB of loads in flight on a multiprocessor; eight would spill registers.
// __grid_constant__ lets threads index a ragged split's table without a copy in local memory.
template <typename Map>
__global__ void __launch_bounds__(kBlockThreads, 7) row_copy_kernel(
    const __grid_constant__ Map map,
    const std::byte* __restrict__ source,
    std::byte* __restrict__ destination) {
  Thread<Map, GlobalMemory>(map, source, destination).run(blockIdx.x, threadIdx.x);
}

} // namespace

cudaError_t launch(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const std::byte* source,
    std::byte* destination,
    cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidConfiguration;
  with_byte_map(direction, layout, slots, [&](const auto& map) {
    const int64_t blocks = num_blocks(destination, map.destination_bytes());
    if (blocks <= INT_MAX) { // 16 TiB
      row_copy_kernel<<<static_cast<unsigned>(blocks), kBlockThreads, 0, stream>>>(
          map, source, destination);
      status = cudaGetLastError();
    }
  });
  return status;
}

} // namespace fused_gather::kernel
