// The one place that decides which transport a call takes.
#include "plan/staging.h"
#include "transport/direct/direct.h"
#include "transport/group_state.h"
#include "transport/settings.h"
#include "transport/staged/staged.h"
#include "transport/transport.h"

namespace fused_gather {
namespace {

bool tries_direct(at::DeviceType device) {
  return device == at::kCPU && transport_setting() != "staged";
}

} // namespace

std::unique_ptr<Transport> route(const Group& group, at::Device device) {
  const bool requires_direct = transport_setting() == "direct";
  TORCH_CHECK_VALUE(
      !requires_direct || device.is_cpu(),
      "FUSED_GATHER_TRANSPORT=direct serves CPU tensors, but this one is on ", device,
      "; unset it, or set it to auto or staged");
  compare_transport_setting(group, device.type());
  if (tries_direct(device.type()) && group.member.num_ranks > 1) {
    if (auto transport = direct::connect(group, requires_direct)) {
      return transport;
    }
  }
  return staged::make_transport(group);
}

bool is_plain_collective(const TracedCall& call, std::optional<std::string_view> group_name) {
  const bool is_staged = !tries_direct(call.device) && transport_setting() != "direct";
  const bool sends_equal_slots = !call.is_ragged && !check_setting() && call.dtype != at::kByte &&
                                 wire_dtype(call.dtype) == call.dtype;
  // A CPU graph may come to run on gloo, whatever it was traced with. There only a sum is left to
  // the backend, and in a package torch's own wait can deadlock: see gil.h.
  const bool suits_device = call.device == at::kCPU ? call.op == "sum" && !call.is_packaged
                                                    : call.op == "sum" || call.op == "avg";
  return is_staged && sends_equal_slots && suits_device &&
         !(group_name && Group(*group_name).misreads_coalesced_gather(call.device));
}

void compare_settings(const Group& group, at::DeviceType device) {
  compare_transport_setting(group, device);
  if (!tries_direct(device)) {
    compare_check_setting(group, device);
    GroupState& state = group.state();
    if (!state.key_prefix.empty() && !state.has_graphs.exchange(true)) {
      group->getStore()->set(state.key_prefix + "graphs", "1");
    }
  }
}

} // namespace fused_gather
