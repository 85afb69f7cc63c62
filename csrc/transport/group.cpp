#include "transport/group.h"

#include <ATen/ops/empty.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "transport/group_state.h"

namespace fused_gather {
namespace {

// Newer versions of torch renamed these methods and deprecated the old names.
template <typename ProcessGroup, typename... Args>
Work call_all_gather(ProcessGroup& group, Args&... args) {
  if constexpr (requires { group.all_gather_single_coalesced(args...); }) {
    return group.all_gather_single_coalesced(args...);
  } else {
    return group.allgather_into_tensor_coalesced(args...);
  }
}

template <typename ProcessGroup, typename... Args>
Work call_reduce_scatter(ProcessGroup& group, Args&... args) {
  if constexpr (requires { group.reduce_scatter_single_coalesced(args...); }) {
    return group.reduce_scatter_single_coalesced(args...);
  } else {
    return group.reduce_scatter_tensor_coalesced(args...);
  }
}

template <typename ProcessGroup, typename... Args>
Work call_all_to_all(ProcessGroup& group, Args&... args) {
  if constexpr (requires { group.all_to_all_single(args...); }) {
    return group.all_to_all_single(args...);
  } else {
    return group.alltoall_base(args...);
  }
}

template <typename ProcessGroup, typename... Args>
Work call_plain_all_gather(ProcessGroup& group, Args&... args) {
  if constexpr (requires { group.all_gather_single(args...); }) {
    return group.all_gather_single(args...);
  } else {
    return group._allgather_base(args...);
  }
}

template <typename ProcessGroup, typename... Args>
Work call_plain_reduce_scatter(ProcessGroup& group, Args&... args) {
  if constexpr (requires { group.reduce_scatter_single(args...); }) {
    return group.reduce_scatter_single(args...);
  } else {
    return group._reduce_scatter_base(args...);
  }
}

// Some backends, such as MPI and torch 2.11's debug wrapper, lack the coalesced calls, and say so
// only when called. No compiled peer can use them either.
template <typename Coalesced, typename Plain>
Work coalesced_or_plain(std::atomic<bool>& is_missing, Coalesced coalesced, Plain plain) {
  if (!is_missing) {
    try {
      return coalesced();
    } catch (const c10::Error& error) {
      if (!error.msg().ends_with("_coalesced")) {
        throw;
      }
      is_missing = true;
    }
  }
  return plain();
}

c10::intrusive_ptr<c10d::ProcessGroup> resolve(std::string_view name) {
  try {
    return c10d::resolve_process_group(std::string(name));
  } catch (const c10::Error&) {
    C10_THROW_ERROR(
        ValueError, c10::str(
                        "this rank has no process group named '", name,
                        "'; pass the group_name of a live group that this rank is a member of"));
  }
}

} // namespace

Group::Group(std::string_view name)
    : group_(resolve(name)),
      state_(GroupState::of(group_)),
      name(name),
      member{group_->getRank(), group_->getSize()} {}

c10::intrusive_ptr<c10d::Backend> Group::backend(at::DeviceType device) const {
  for (const c10::Device served : group_->getDeviceTypes()) {
    if (served.type() == device) {
      return group_->getBackend(device);
    }
  }
  return {};
}

std::string Group::backend_name(at::DeviceType device) const {
  const auto found = backend(device);
  return found ? found->getBackendName() : "";
}

Work Group::all_gather(const at::Tensor& output, const at::Tensor& input, bool async) const {
  std::vector<at::Tensor> outputs{output}, inputs{input};
  c10d::AllgatherOptions options;
  options.asyncOp = async;
  const auto plain = [&] { return call_plain_all_gather(*group_, outputs[0], inputs[0], options); };
  if (misreads_coalesced_gather(input.device().type())) {
    return plain();
  }
  return coalesced_or_plain(
      state_->lacks_coalesced_gather,
      [&] { return call_all_gather(*group_, outputs, inputs, options); }, plain);
}

Work Group::reduce_scatter(
    const at::Tensor& output, const at::Tensor& input, const c10d::ReduceOp& op, bool async) const {
  std::vector<at::Tensor> outputs{output}, inputs{input};
  c10d::ReduceScatterOptions options;
  options.reduceOp = op;
  options.asyncOp = async;
  return coalesced_or_plain(
      state_->lacks_coalesced_reduction,
      [&] { return call_reduce_scatter(*group_, outputs, inputs, options); },
      [&] { return call_plain_reduce_scatter(*group_, outputs[0], inputs[0], options); });
}

Work Group::all_to_all(
    at::Tensor output,
    at::Tensor input,
    std::vector<int64_t> output_counts,
    std::vector<int64_t> input_counts,
    bool async) const {
  c10d::AllToAllOptions options;
  options.asyncOp = async;
  return call_all_to_all(*group_, output, input, output_counts, input_counts, options);
}

void Group::exchange_bytes(const void* mine, void* all, int64_t bytes, at::Device device) const {
  // This is no part of the user's program, so none of their dispatch modes or transforms may see
  // it.
  const c10::impl::ForceDispatchKeyGuard hidden(
      c10::default_included_set, c10::default_excluded_set | c10::python_ks);
  const at::Tensor sent = at::empty({bytes}, at::kByte);
  std::memcpy(sent.mutable_data_ptr(), mine, bytes);
  const at::Tensor input = sent.to(device_for_numbers(device));
  const at::Tensor output = at::empty({member.num_ranks * bytes}, input.options());
  if (const Work work = all_gather(output, input, /*async=*/false)) {
    work->wait();
  }
  std::memcpy(all, output.cpu().const_data_ptr(), output.nbytes());
}

} // namespace fused_gather
