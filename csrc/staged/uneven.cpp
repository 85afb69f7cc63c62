#include "staged/uneven.h"

namespace fused_gather::staged {
namespace {

// NCCL takes lists of uneven tensors, and groups one broadcast or reduction for each.
bool takes_uneven_lists(const Group& group, const at::Tensor& tensor) {
  return backend_name(group, tensor.device().type()) == "nccl";
}

} // namespace

Works broadcast_pieces(const Group& group, const std::vector<at::Tensor>& pieces, bool async) {
  if (takes_uneven_lists(group, pieces[0])) {
    std::vector<std::vector<at::Tensor>> outputs{pieces};
    std::vector<at::Tensor> inputs{pieces[group->getRank()]};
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
    std::vector<at::Tensor> outputs{pieces[group->getRank()]};
    std::vector<std::vector<at::Tensor>> inputs{pieces};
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
