// The process group, through the part of c10d that every supported torch shares.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <type_traits>

namespace fused_gather {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
// Null where a synchronous call has nothing left to wait for.
using Work = c10::intrusive_ptr<c10d::Work>;
using Works = std::vector<Work>;

// Raises if this rank is not a member of a group of that name.
Group resolve_group(const std::string& name);

// "gloo", "nccl" and so on; empty if the group has no backend for the device type.
std::string backend_name(const Group& group, c10::DeviceType type);

Work all_gather(const Group& group, at::Tensor output, at::Tensor input, bool async);
Work reduce_scatter(
    const Group& group, at::Tensor output, at::Tensor input, const c10d::ReduceOp& op, bool async);

// Every rank's value. They cross `device` only if the group has no CPU backend.
template <typename T>
std::vector<T> exchange(const Group& group, T value, at::Device device = at::kCPU) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (!backend_name(group, at::kCPU).empty()) {
    device = at::kCPU;
  }
  constexpr int64_t kBytes = sizeof(T);
  // A copy, because a backend may still read it after a failed wait.
  const at::Tensor mine =
      at::from_blob(&value, {kBytes}, at::kByte).to(device, at::kByte, false, /*copy=*/true);
  const at::Tensor all = at::empty({group->getSize() * kBytes}, mine.options());
  if (const Work work = all_gather(group, all, mine, /*async=*/false)) {
    work->wait();
  }
  std::vector<T> values(group->getSize());
  std::memcpy(values.data(), all.cpu().const_data_ptr(), all.nbytes());
  return values;
}

} // namespace fused_gather
