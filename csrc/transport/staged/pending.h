// Finishing a collective, now or at c10d's wait_tensor.
#pragma once

#include <functional>

#include "transport/group.h"

namespace fused_gather::staged {

void wait_all(const Works& works);

// Has wait_tensor(output) wait for the collectives, then run `copy`, which uses `buffers`, on the
// waiter's stream.
void finish_on_wait(
    const at::Tensor& output,
    Works works,
    std::vector<at::Tensor> buffers = {},
    std::function<void()> copy = nullptr);

} // namespace fused_gather::staged
