#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <optional>

#include "row_copy/byte_map.h"

namespace fused_gather::kernel {

// False only for a ragged split over more ranks than this version of CUDA can pass to a kernel.
bool takes(const Layout& layout);

// Enqueues the whole copy as one kernel on the current device. The layout must not be empty.
cudaError_t launch(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const std::byte* source,
    std::byte* destination,
    std::optional<int> forced_kind,
    cudaStream_t stream);

} // namespace fused_gather::kernel
