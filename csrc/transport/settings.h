// The environment variables. Every rank of a group must set them alike.
#pragma once

#include "transport/group.h"

namespace fused_gather {

// FUSED_GATHER_TRANSPORT: "auto", "staged" or "direct".
std::string_view transport_setting();
// FUSED_GATHER_CHECK.
bool check_setting();

// Each raises if the ranks' settings would have them send different things. Only a group's first
// call compares them. It goes through the group's store, which no setting affects.
void compare_transport_setting(const Group& group, at::DeviceType device);
void compare_check_setting(const Group& group, at::DeviceType device);

} // namespace fused_gather
