#include "collectives.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "direct/direct.h"
#include "row_copy/row_copy.h"
#include "settings.h"
#include "staged/staged.h"

namespace fused_gather {
namespace {

// Null for the staged transport.
std::shared_ptr<direct::Connection> choose_transport(const Group& group, at::Device device) {
  const std::string_view setting = transport_setting();
  TORCH_CHECK_VALUE(
      setting != "direct" || device.is_cpu(),
      "FUSED_GATHER_TRANSPORT=direct serves CPU tensors, but this one is on ", device,
      "; unset it, or set it to auto or staged");
  if (setting == "staged" || !device.is_cpu() || group->getSize() == 1) {
    return nullptr;
  }
  return direct::Connection::of(group, /*required=*/setting == "direct");
}

at::Tensor run(const Call& call, bool async, const std::string& group_name) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Group group = resolve_group(group_name);
  if (const auto connection = choose_transport(group, call.input.device())) {
    return direct::run(group, *connection, call);
  }
  return staged::run(group, call, async);
}

Slots checked_slots(const Layout& layout, const at::Tensor& like, int64_t slot_numel) {
  const auto item_bytes = static_cast<int64_t>(like.itemsize());
  TORCH_CHECK_VALUE(
      slot_numel >= layout.max_shard_bytes() / item_bytes &&
          slot_numel <= INT64_MAX / item_bytes / layout.num_ranks &&
          slot_numel * item_bytes % kSlotAlignBytes == 0,
      "a slot of ", slot_numel,
      " elements must be a multiple of 16 bytes and hold the largest shard, of ",
      layout.max_shard_bytes(), " bytes");
  return Slots::equal(slot_numel * item_bytes);
}

} // namespace

at::Tensor gather_unpad(
    const at::Tensor& shard, int64_t dim, int64_t size, const std::string& group_name) {
  return run({Kind::kGather, shard, dim, size, {}, {}}, /*async=*/false, group_name);
}

at::Tensor all_gather_rows(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    at::IntArrayRef sizes,
    std::string_view /*grad*/,
    bool async_op,
    const std::string& group_name) {
  return run({Kind::kGather, shard, dim, size, sizes, {}}, async_op, group_name);
}

at::Tensor reduce_scatter_rows(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view op,
    bool async_op,
    const std::string& group_name) {
  return run({Kind::kReduceScatter, tensor, dim, rows, sizes, op}, async_op, group_name);
}

at::Tensor all_gather_flat(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    at::IntArrayRef sizes,
    const std::string& group_name) {
  return run({Kind::kGather, shard, dim, size, sizes, {}}, /*async=*/true, group_name).view(-1);
}

at::Tensor reduce_scatter_flat(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view op,
    const std::string& group_name) {
  return reduce_scatter_rows(tensor, dim, rows, sizes, op, /*async_op=*/true, group_name).view(-1);
}

at::Tensor take_rows(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    const std::string& group_name) {
  const Group group = resolve_group(group_name);
  check_tensor(tensor);
  dim = wrap_dim(tensor, dim);
  const Layout layout = make_layout(tensor, dim, tensor.size(dim), sizes, group->getSize());
  check_expected_rows(rows, layout, group->getRank());
  return tensor.narrow(dim, layout.first_row(group->getRank()), rows)
      .clone(at::MemoryFormat::Contiguous);
}

at::Tensor pad_shard(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    int64_t slot_numel,
    const std::string& group_name) {
  const Group group = resolve_group(group_name);
  const Call call{Kind::kGather, shard, dim, size, {}, {}};
  checked_slots(call.plan(group->getRank(), group->getSize()).layout, shard, slot_numel);
  const at::Tensor slot = allocate({slot_numel}, shard.options());
  staged::fill_slot(slot.view(at::kByte), shard);
  return slot;
}

at::Tensor pack(const at::Tensor& tensor, int64_t dim, int64_t num_ranks, int64_t slot_numel) {
  check_tensor(tensor);
  dim = wrap_dim(tensor, dim);
  const Layout layout = make_layout(tensor, dim, tensor.size(dim), {}, num_ranks);
  const Slots slots = checked_slots(layout, tensor, slot_numel);
  const at::Tensor staging = allocate({num_ranks * slot_numel}, tensor.options());
  copy_rows(Direction::kPack, layout, slots, tensor.contiguous(), staging);
  return staging;
}

at::Tensor unpack(
    const at::Tensor& staging, at::IntArrayRef shape, int64_t dim, int64_t num_ranks) {
  check_tensor(staging);
  const at::Tensor like = at::empty(shape, staging.options().device(at::kMeta));
  dim = wrap_dim(like, dim);
  const Layout layout = make_layout(like, dim, shape[dim], {}, num_ranks);
  const Slots slots = checked_slots(layout, staging, staging.numel() / num_ranks);
  const at::Tensor output = allocate(shape, staging.options());
  copy_rows(Direction::kUnpack, layout, slots, staging.contiguous(), output);
  return output;
}

bool is_direct(const std::string& group_name) {
  return choose_transport(resolve_group(group_name), at::kCPU) != nullptr;
}

} // namespace fused_gather
