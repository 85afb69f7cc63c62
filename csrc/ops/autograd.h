// The Autograd kernel of all our ops. It has the form of those that torch generates, and so serves
// forward-mode AD, torch.func and compiled autograd too. Only a derivative itself enters Python.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace fused_gather {

// The formulas of fused_gather/_ops/derivatives.py. The Python module sets them. Each takes the
// op's name, and its arguments after the input.
struct Derivatives {
  using Arguments = c10::ArrayRef<c10::IValue>;
  at::Tensor (*gradient)(
      const std::string& op, const at::Tensor& grad, Arguments, c10::SymIntArrayRef input_shape);
  at::Tensor (*tangent)(const std::string& op, const at::Tensor& tangent, Arguments);
};
inline Derivatives derivatives{};

void autograd_kernel(
    const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

} // namespace fused_gather
