#include "row_copy/row_copy.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <sys/mman.h>

#include <cstring>

#ifdef FUSED_GATHER_CUDA
#include <c10/cuda/CUDAGuard.h>

#include "row_copy/kernel.h"
#endif

namespace fused_gather {
namespace {

template <typename Map>
void copy_on_cpu(const Map& map, const std::byte* source, std::byte* destination) {
  at::parallel_for(0, map.destination_bytes(), kCpuGrainBytes, [&](int64_t at, int64_t end) {
    while (at < end) {
      const Run<int64_t> run = map.locate(at);
      const int64_t bytes = std::min(run.bytes, end - at);
      if (run.is_padding()) {
        std::memset(destination + at, 0, bytes);
      } else {
        std::memcpy(destination + at, source + run.source, bytes);
      }
      at += bytes;
    }
  });
}

// Faulting in fresh memory 4 KiB at a time costs more than copying into it.
void advise_huge_pages(const at::Tensor& tensor) {
  constexpr int64_t kHugePageBytes = 2 << 20;
  const auto address = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  const int64_t begin = round_up(address, kHugePageBytes);
  const int64_t end = (address + static_cast<int64_t>(tensor.nbytes())) & -kHugePageBytes;
  if (begin < end) {
    // Only advice: where the kernel refuses it, the copy is slower and no less right.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
}

} // namespace

void copy_rows(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const at::Tensor& source,
    const at::Tensor& destination) {
  RECORD_FUNCTION(
      direction == Direction::kPack ? "fused_gather::pack" : "fused_gather::unpack",
      c10::ArrayRef<const c10::IValue>());
  if (layout.full_bytes() == 0) {
    destination.zero_();
    return;
  }
#ifdef FUSED_GATHER_CUDA
  if (source.is_cuda()) {
    const c10::cuda::CUDAGuard guard(source.device());
    const cudaError_t status = kernel::launch(
        direction, layout, slots, bytes_of(source), mutable_bytes_of(destination),
        c10::cuda::getCurrentCUDAStream());
    TORCH_CHECK(
        status == cudaSuccess, "fused_gather could not launch its kernel on ", source.device(),
        ": ", cudaGetErrorString(status),
        ". It was built for " FUSED_GATHER_CUDA_ARCHITECTURES
        "; for another GPU, set TORCH_CUDA_ARCH_LIST and import it again.");
    return;
  }
#endif
  TORCH_INTERNAL_ASSERT(source.is_cpu() && destination.is_cpu());
  with_byte_map<int64_t, kMaxRaggedRanks>(direction, layout, slots, [&](const auto& map) {
    copy_on_cpu(map, bytes_of(source), mutable_bytes_of(destination));
  });
}

at::Tensor allocate(at::IntArrayRef shape, const at::TensorOptions& options) {
  at::Tensor tensor = at::empty(shape, options);
  if (tensor.is_cpu()) {
    advise_huge_pages(tensor);
  }
  return tensor;
}

} // namespace fused_gather
