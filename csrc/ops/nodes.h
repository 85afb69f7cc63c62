// Makes autograd nodes, and gives them to tensors, on any supported torch.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>

namespace fused_gather {

// Torch 2.13 changed how nodes are held, and 2.14 added hooks for their creation.
using NodePointer = decltype(torch::autograd::Edge::function);

template <typename Node, typename Pointer = NodePointer, typename... Args>
Pointer make_node(const Args&... args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return Pointer(new Node(args...), [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(args...);
  }
}

void attach(const auto& node, const at::Tensor& result) {
  torch::autograd::set_history(result, node);
  if constexpr (requires { fire_node_creation_hooks(node); }) {
    fire_node_creation_hooks(node);
  }
}

} // namespace fused_gather
