#include "row_copy/launch.h"

#ifdef FUSED_GATHER_CUDA_ARCHITECTURES
#include <c10/cuda/CUDAGuard.h>

#include "row_copy/kernel.h"
#endif

namespace fused_gather {

KernelStatus& kernel_status() {
  static KernelStatus status;
  return status;
}

#ifdef FUSED_GATHER_CUDA_ARCHITECTURES

const char* cuda_architectures() {
  return FUSED_GATHER_CUDA_ARCHITECTURES;
}

std::optional<std::string> launch_kernel(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const std::byte* source,
    std::byte* destination,
    c10::Device device) {
  if (!kernel::takes(layout)) {
    return c10::str(
        "a ragged split over ", layout.num_ranks, " ranks needs nvcc 12.1 or newer; install that");
  }
  const c10::cuda::CUDAGuard guard(device);
  const cudaError_t status = kernel::launch(
      direction, layout, slots, source, destination, kernel_status().forced_kind,
      c10::cuda::getCurrentCUDAStream());
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    return c10::str(
        "it was built for ", cuda_architectures(), ", not for ", device,
        "; set TORCH_CUDA_ARCH_LIST to that GPU's architecture");
  }
  TORCH_CHECK(
      status == cudaSuccess, "fused_gather could not launch its kernel on ", device, ": ",
      cudaGetErrorString(status));
  return std::nullopt;
}

#else

const char* cuda_architectures() {
  return "";
}

std::optional<std::string> launch_kernel(
    Direction, const Layout&, Slots, const std::byte*, std::byte*, c10::Device) {
  return kernel_status().why_missing;
}

#endif

} // namespace fused_gather
