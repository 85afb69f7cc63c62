// The one place that decides which transport a call takes.
#include "plan/staging.h"
#include "transport/direct/direct.h"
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

bool is_plain_collective(at::DeviceType device, at::ScalarType dtype) {
  return !tries_direct(device) && transport_setting() != "direct" && !check_setting() &&
         dtype != at::kByte && wire_dtype(dtype) == dtype;
}

void compare_settings(const Group& group, at::DeviceType device) {
  compare_transport_setting(group, device);
  if (!tries_direct(device)) {
    compare_check_setting(group, device);
  }
}

} // namespace fused_gather
