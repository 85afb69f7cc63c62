// The Autograd kernel of all our ops. A call that needs no derivative never enters Python.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace fused_gather {

// Gives a result its derivatives. The Python module sets it.
inline at::Tensor (*differentiate)(
    const c10::OperatorHandle& op,
    c10::ArrayRef<c10::IValue> arguments,
    at::Tensor result) = nullptr;

inline void autograd_kernel(
    const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor& input = given[0].toTensor();
  const bool has_derivative = (c10::GradMode::is_enabled() && input.requires_grad()) ||
                              input._fw_grad(/*level=*/0).defined();
  const std::vector<c10::IValue> arguments =
      has_derivative ? given.vec() : std::vector<c10::IValue>();
  {
    const at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  if (has_derivative) {
    stack->back() = differentiate(op, arguments, std::move(stack->back()).toTensor());
  }
}

} // namespace fused_gather
