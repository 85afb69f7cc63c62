// Defines an op of ours with its kernel. fused_gather/_ops/table.py says how torch should treat it.
//
// In every schema the tensor comes first. Empty sizes mean torch.chunk's split. Whatever depends on
// the rank, such as `rows`, is an argument, so that it is part of the compile cache's key.
// `group_name` comes last because Inductor looks for it there. Saved programs name these schemas,
// so none may ever change.
#pragma once

#include <torch/library.h>

#include "ops/autograd.h"

namespace fused_gather {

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
    library.impl(name.c_str(), torch::dispatch(key, Kernel(kernel)));
  }
  library.impl(
      name.c_str(),
      torch::dispatch(Key::Autograd, torch::CppFunction::makeFromBoxedFunction<autograd_kernel>()));
}

} // namespace fused_gather
