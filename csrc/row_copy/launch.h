// The CUDA kernel, as host code sees it. No other C++ depends on whether the build has one.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>

#include "row_copy/byte_map.h"

namespace fused_gather {

// Those that the kernel was built for, or nothing.
const char* cuda_architectures();

// Enqueues the copy on the device's current stream. If the kernel cannot serve this GPU or this
// layout, returns why, and the remedy.
std::optional<std::string> launch_kernel(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const std::byte* source,
    std::byte* destination,
    c10::Device device);

struct KernelStatus {
  // Why this build has no CUDA kernel, and the remedy. The loader knows.
  std::string why_missing;
  // Lets tests take a GPU's path without a kernel on CPU tensors.
  bool pretend_missing_on_cpu = false;
  // Lets the benchmark time one kernel::Kind wherever it can serve.
  std::optional<int> forced_kind;
};
KernelStatus& kernel_status();

} // namespace fused_gather
