#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "row_copy/byte_map.h"

namespace fused_gather::kernel {

// Enqueues the whole copy as one kernel on the current device. The layout must not be empty.
cudaError_t launch(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const std::byte* source,
    std::byte* destination,
    cudaStream_t stream);

} // namespace fused_gather::kernel
