// Defines an op of ours with its kernel. fused_gather/_ops/table.py says how torch should treat it.
//
// In every schema the tensor comes first. Empty sizes mean torch.chunk's split. Whatever depends on
// the rank, such as `rows`, is an argument, so that it is part of the compile cache's key.
// `group_name` comes last because Inductor looks for it there. Saved programs name these schemas,
// so none may ever change.
#pragma once

#include <torch/library.h>

#include "ops/autograd.h"
#include "transport/gil.h"

namespace fused_gather {

// AOTInductor holds the GIL, and passes an empty list as None, which no other argument of ours can
// be. The schemas cannot allow None instead, because Inductor's C++ wrapper has no optional lists.
// That wrapper passes sizes as a list of SymInts, which a kernel of plain ints does not take.
class ForAotInductor final : public c10::OperatorKernel {
 public:
  explicit ForAotInductor(c10::KernelFunction kernel) : kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    for (auto it = stack->end() - op.schema().arguments().size(); it != stack->end(); ++it) {
      if (it->isNone()) {
        *it = c10::List<int64_t>();
      } else if (it->isList() && !it->isIntList()) {
        const std::vector<c10::SymInt> sizes = it->toSymIntVector();
        *it = C10_AS_INTARRAYREF_SLOW(sizes).vec();
      }
    }
    without_gil([&] { kernel_.callBoxed(op, keys, stack); });
  }

 private:
  c10::KernelFunction kernel_;
};

template <typename Kernel>
torch::CppFunction boxed(c10::DispatchKey key, Kernel kernel) {
  auto unboxed = c10::KernelFunction::makeFromUnboxedRuntimeFunction(kernel);
  return torch::dispatch(
      key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<ForAotInductor>(unboxed)));
}

template <typename Kernel>
void define(
    torch::Library& library,
    const std::string& name,
    const std::string& arguments,
    Kernel kernel,
    std::vector<at::Tag> tags = {}) {
  library.set_python_module("fused_gather._ops.fakes");
  tags.insert(tags.end(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  const char* result = arguments.find("(a!)") == arguments.npos ? "Tensor" : "Tensor(a!)";
  library.def((name + "(" + arguments + ") -> " + result).c_str(), std::as_const(tags));
  // The last is for sparse tensors and other devices, so that they get our error.
  using Key = c10::DispatchKey;
  for (const Key key : {Key::CPU, Key::CUDA, Key::CompositeExplicitAutograd}) {
    library.impl(name.c_str(), boxed(key, kernel));
  }
  library.impl(
      name.c_str(),
      torch::dispatch(Key::Autograd, torch::CppFunction::makeFromBoxedFunction<autograd_kernel>()));
}

} // namespace fused_gather
