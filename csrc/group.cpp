#include "group.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace fused_gather {
namespace {

// Newer versions of torch renamed these methods and deprecated the old names.
template <typename ProcessGroup, typename... Args>
Work call_all_gather(ProcessGroup& group, Args&... args) {
  if constexpr (requires { group.all_gather_single(args...); }) {
    return group.all_gather_single(args...);
  } else {
    return group._allgather_base(args...);
  }
}

template <typename ProcessGroup, typename... Args>
Work call_reduce_scatter(ProcessGroup& group, Args&... args) {
  if constexpr (requires { group.reduce_scatter_single(args...); }) {
    return group.reduce_scatter_single(args...);
  } else {
    return group._reduce_scatter_base(args...);
  }
}

} // namespace

Group resolve_group(const std::string& name) {
  try {
    return c10d::resolve_process_group(name);
  } catch (const c10::Error&) {
    C10_THROW_ERROR(
        ValueError, c10::str(
                        "this rank has no process group named '", name,
                        "'; pass the group_name of a live group that this rank is a member of"));
  }
}

std::string backend_name(const Group& group, c10::DeviceType type) {
  for (const c10::Device device : group->getDeviceTypes()) {
    if (device.type() == type) {
      return group->getBackend(type)->getBackendName();
    }
  }
  return "";
}

Work all_gather(const Group& group, at::Tensor output, at::Tensor input, bool async) {
  c10d::AllgatherOptions options;
  options.asyncOp = async;
  return call_all_gather(*group, output, input, options);
}

Work reduce_scatter(
    const Group& group, at::Tensor output, at::Tensor input, const c10d::ReduceOp& op, bool async) {
  c10d::ReduceScatterOptions options;
  options.reduceOp = op;
  options.asyncOp = async;
  return call_reduce_scatter(*group, output, input, options);
}

} // namespace fused_gather
