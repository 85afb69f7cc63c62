#include "transport/staged/uneven.h"

namespace fused_gather::staged {
namespace {

// Torch's own NCCL backends take lists of uneven tensors, and group one broadcast or reduction for
// each. Their class tells them apart where a name cannot: they go by "nccl", "nccl2" and
// "nccl-lazy", and torchcomms' "nccl" refuses such lists.
bool takes_uneven_lists(const Group& group, const at::Tensor& tensor) {
  const c10d::Backend& backend = *group.backend(tensor.device().type());
  const std::string_view mangled = typeid(backend).name();
  return mangled.starts_with("N4c10d") && mangled.find("ProcessGroupNCCL") != mangled.npos;
}

// Empty tensors all have one address, which a backend may take for a list of aliases.
std::vector<at::Tensor> without_empty_pieces(std::vector<at::Tensor> pieces) {
  for (at::Tensor& piece : pieces) {
    if (piece.numel() == 0) {
      piece = piece.new_zeros({1});
    }
  }
  return pieces;
}

} // namespace

Works broadcast_pieces(const Group& group, const std::vector<at::Tensor>& pieces, bool async) {
  if (takes_uneven_lists(group, pieces[0])) {
    std::vector<std::vector<at::Tensor>> outputs{without_empty_pieces(pieces)};
    std::vector<at::Tensor> inputs{outputs[0][group.member.rank]};
    c10d::AllgatherOptions options;
    options.asyncOp = async;
    return {group->allgather(outputs, inputs, options)};
  }
  Works works;
  c10d::BroadcastOptions options;
  for (const at::Tensor& piece : pieces) {
    if (std::vector<at::Tensor> tensors{piece}; piece.numel() > 0) {
      works.push_back(group->broadcast(tensors, options));
    }
    ++options.rootRank;
  }
  return works;
}

Works reduce_pieces(
    const Group& group,
    const std::vector<at::Tensor>& pieces,
    const c10d::ReduceOp& op,
    bool async) {
  if (takes_uneven_lists(group, pieces[0])) {
    std::vector<std::vector<at::Tensor>> inputs{without_empty_pieces(pieces)};
    std::vector<at::Tensor> outputs{inputs[0][group.member.rank]};
    c10d::ReduceScatterOptions options;
    options.reduceOp = op;
    options.asyncOp = async;
    return {group->reduce_scatter(outputs, inputs, options)};
  }
  Works works;
  c10d::ReduceOptions options;
  options.reduceOp = op;
  for (const at::Tensor& piece : pieces) {
    if (std::vector<at::Tensor> tensors{piece}; piece.numel() > 0) {
      works.push_back(group->reduce(tensors, options));
    }
    ++options.rootRank;
  }
  return works;
}

} // namespace fused_gather::staged
