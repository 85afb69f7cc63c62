// The process group, through the part of c10d that every supported torch shares.
#pragma once

#include <cstring>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <type_traits>

#include "plan/arguments.h"

namespace fused_gather {

// Null where a synchronous call has nothing left to wait for.
using Work = c10::intrusive_ptr<c10d::Work>;
using Works = std::vector<Work>;

struct GroupState;

class Group {
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
  const std::shared_ptr<GroupState> state_;

 public:
  // Raises if this rank is not a member of a group of that name.
  explicit Group(std::string_view name);

  // A group written in Python may not know its own.
  const std::string name;
  const Member member;

  c10d::ProcessGroup* operator->() const {
    return group_.get();
  }
  GroupState& state() const {
    return *state_;
  }

  // Null if the group has none for the device type, as one written in Python has for none.
  c10::intrusive_ptr<c10d::Backend> backend(at::DeviceType device) const;
  // "gloo", "nccl" and so on, or nothing.
  std::string backend_name(at::DeviceType device) const;
  // The fake backend has no peers, and moves no data.
  bool is_fake(at::DeviceType device) const {
    return backend_name(device) == "fake";
  }
  // gloo's coalesced all-gather, which torch's functional one calls, takes any tensor for host
  // memory. Its other collectives copy a GPU's tensors through the host.
  bool misreads_coalesced_gather(at::DeviceType device) const {
    return device != at::kCPU && backend_name(device) == "gloo";
  }
  // Where a few numbers that the host needs should travel: `otherwise` only without a CPU backend.
  at::Device device_for_numbers(at::Device otherwise) const {
    return backend(at::kCPU) ? at::kCPU : otherwise;
  }

  // The very calls that torch's functional collectives make, which a compiled peer may be running.
  Work all_gather(const at::Tensor& output, const at::Tensor& input, bool async) const;
  Work reduce_scatter(
      const at::Tensor& output,
      const at::Tensor& input,
      const c10d::ReduceOp& op,
      bool async) const;
  Work all_to_all(
      at::Tensor output,
      at::Tensor input,
      std::vector<int64_t> output_counts,
      std::vector<int64_t> input_counts,
      bool async) const;

  // Every rank's value, by the backend's own all-gather.
  template <typename T>
  std::vector<T> exchange(const T& value, at::Device device = at::kCPU) const {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> values(member.num_ranks);
    exchange_bytes(&value, values.data(), sizeof(T), device);
    return values;
  }

 private:
  void exchange_bytes(const void* mine, void* all, int64_t bytes, at::Device device) const;
};

} // namespace fused_gather
