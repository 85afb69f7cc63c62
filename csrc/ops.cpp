#include <torch/library.h>

#include "collectives.h"

namespace fused_gather {

// Empty `sizes` mean torch.chunk's split. Whatever depends on the rank, such as `rows`, is an
// argument, so that it is part of the compile cache's key. `group_name` comes last because
// Inductor looks for it there.
TORCH_LIBRARY(fused_gather, m) {
  m.set_python_module("fused_gather._ops");
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  m.def("gather_unpad(Tensor shard, int dim, SymInt size, str group_name) -> Tensor", tags);
  m.def(
      "_all_gather(Tensor shard, int dim, SymInt size, SymInt[] sizes, str grad, bool async_op, "
      "str group_name) -> Tensor",
      tags);
  m.def(
      "_reduce_scatter(Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str op, "
      "bool async_op, str group_name) -> Tensor",
      tags);
  // Asynchronous, for compiled graphs. Flat, because Inductor cannot order the strides of a
  // wait_tensor whose input has an unbacked size.
  m.def(
      "_all_gather_flat(Tensor shard, int dim, SymInt size, SymInt[] sizes, str group_name) "
      "-> Tensor",
      tags);
  m.def(
      "_reduce_scatter_flat(Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str op, "
      "str group_name) -> Tensor",
      tags);
  m.def(
      "_take_shard(Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str group_name) -> Tensor",
      tags);
  m.def(
      "_pad_shard(Tensor shard, int dim, SymInt size, SymInt slot_numel, str group_name) -> Tensor",
      tags);
  m.def("_pack(Tensor tensor, int dim, int num_ranks, SymInt slot_numel) -> Tensor", tags);
  m.def("_unpack(Tensor staging, SymInt[] shape, int dim, int num_ranks) -> Tensor", tags);
}

static void register_kernels(torch::Library& m) {
  m.impl("gather_unpad", TORCH_FN(gather_unpad));
  m.impl("_all_gather", TORCH_FN(all_gather_rows));
  m.impl("_reduce_scatter", TORCH_FN(reduce_scatter_rows));
  m.impl("_all_gather_flat", TORCH_FN(all_gather_flat));
  m.impl("_reduce_scatter_flat", TORCH_FN(reduce_scatter_flat));
  m.impl("_take_shard", TORCH_FN(take_rows));
  m.impl("_pad_shard", TORCH_FN(pad_shard));
  m.impl("_pack", TORCH_FN(pack));
  m.impl("_unpack", TORCH_FN(unpack));
}

TORCH_LIBRARY_IMPL(fused_gather, CPU, m) {
  register_kernels(m);
}

TORCH_LIBRARY_IMPL(fused_gather, CUDA, m) {
  register_kernels(m);
}

// Sparse tensors and other devices, so that they get our error and not the dispatcher's.
TORCH_LIBRARY_IMPL(fused_gather, CompositeExplicitAutograd, m) {
  register_kernels(m);
}

} // namespace fused_gather
