// The environment variables. Every rank of a group must set them alike.
#pragma once

#include <c10/util/FunctionRef.h>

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

// Polls for something that other ranks put in the store. False if it has not come after 10 s.
bool wait_for_peers(c10::function_ref<bool()> have_come);

} // namespace fused_gather
