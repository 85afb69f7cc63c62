// A way to move a collective's bytes between the ranks of one group.
#pragma once

#include <memory>

#include "plan/all_gather.h"
#include "plan/all_to_all.h"
#include "plan/reduce_scatter.h"
#include "transport/group.h"

namespace fused_gather {

class Transport {
 public:
  virtual ~Transport() = default;

  // With `async`, the result must pass through c10d's wait_tensor before it is read.
  virtual at::Tensor run(const AllGather& call, bool async) const = 0;
  virtual at::Tensor run(const ReduceScatter& call, bool async) const = 0;
  virtual at::Tensor run(const AllToAll& call, bool async) const = 0;

  // Whether an asynchronous call may return before its result is complete.
  virtual bool defers() const = 0;
};

// The transport of this group's tensors on this device. The group must outlive it. A group's first
// call is a collective.
std::unique_ptr<Transport> route(const Group& group, at::Device device);

// What a tracer knows of a gather, or of a reduce-scatter.
struct TracedCall {
  at::DeviceType device;
  at::ScalarType dtype;
  std::string_view op = "sum";
  bool is_ragged = false;
  // Whether the graph is for AOTInductor.
  bool is_packaged = false;
};

// Whether the call is sure to be one plain collective of the group's, over equal slots, so that a
// graph may hold torch's own. The group need exist only if the answer depends on it.
bool is_plain_collective(const TracedCall& call, std::optional<std::string_view> group_name);

// Compares the ranks' settings as route() and the staged transport would, for a graph that holds
// torch's own collective and so reaches neither.
void compare_settings(const Group& group, at::DeviceType device);

} // namespace fused_gather
