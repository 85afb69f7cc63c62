// The node that leads from a split tensor to its shard: see fused_gather/_models/engine/split.py.
// A model makes one for each of its calls and runs almost none, so only running one enters Python.
#pragma once

#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/nodes.h"

namespace fused_gather {

class Link final : public torch::autograd::Node {
 public:
  // `call` is a tuple of a function and its two arguments after the gradient.
  Link(const at::Tensor& shard, pybind11::handle call)
      : Node(torch::autograd::collect_next_edges(shard)),
        call_(call.inc_ref().ptr(), getPyInterpreter()) {}

  std::string name() const override {
    return "SplitBackward (fused_gather)";
  }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    if (!grads[0].defined()) {
      return {at::Tensor()};
    }
    const pybind11::gil_scoped_acquire gil;
    const auto call = pybind11::reinterpret_borrow<pybind11::tuple>(call_.ptr(getPyInterpreter()));
    return {call[0](grads[0], call[1], call[2]).cast<at::Tensor>()};
  }

  c10::SafePyObject call_;
};

inline void link(const at::Tensor& tensor, const at::Tensor& shard, const pybind11::tuple& call) {
  attach(make_node<Link>(shard, call), tensor);
}

} // namespace fused_gather
