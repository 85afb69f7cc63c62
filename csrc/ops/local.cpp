// The ops that do not communicate: take_shard, and the staged transport's own steps, for graphs
// that hold torch's collective between them.
#include "ops/local.h"

#include <ATen/ops/empty.h>

#include "ops/define.h"
#include "row_copy/row_copy.h"
#include "transport/staged/buffers.h"
#include "transport/staged/staged.h"
#include "transport/transport.h"

namespace fused_gather {
namespace {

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

// Before torch's all-gather, in a graph that may have been made for another backend.
void check_gather(const Group& group, at::DeviceType device) {
  TORCH_CHECK_VALUE(
      !group.misreads_coalesced_gather(device),
      "this graph holds torch's all-gather, which gloo cannot run on ", device,
      " tensors; give group '", group.name,
      "' the backend nccl, or lower the program again with this group");
  compare_settings(group, device);
}

at::Tensor take_shard(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view group_name) {
  const Member member = Group(group_name).member;
  check_tensor(tensor);
  dim = wrap_dim(tensor.sizes(), dim);
  const Layout layout =
      make_layout(tensor.sizes(), tensor.itemsize(), dim, {sizes}, member.num_ranks);
  check_expected_rows(rows, layout, member.rank);
  return tensor.narrow(dim, layout.first_row(member.rank), rows)
      .clone(at::MemoryFormat::Contiguous);
}

at::Tensor pad_shard(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    int64_t slot_numel,
    std::string_view group_name) {
  const Group group(group_name);
  checked_slots(AllGather{shard, dim, size}.plan(group.member).layout, shard, slot_numel);
  check_gather(group, shard.device().type());
  const at::Tensor slot = allocate({slot_numel}, shard.options());
  staged::fill_slot(staged::flatten_as(slot, at::kByte), shard);
  return slot;
}

// pad_shard's checks alone, for a compiled kernel that writes the slot itself.
void check_unwritten(
    const Group& group, at::IntArrayRef shape, int64_t dim, int64_t size, at::DeviceType device) {
  dim = wrap_dim(shape, dim);
  const Layout layout =
      make_layout(shape_with(shape, dim, size), /*item_bytes=*/1, dim, {}, group.member.num_ranks);
  check_shard(shape, dim, layout, group.member.rank, "sizes", "gather_ragged");
  check_gather(group, device);
}

at::Tensor check_shard_shape(
    at::IntArrayRef shape,
    int64_t dim,
    int64_t size,
    at::Device device,
    std::string_view group_name) {
  check_unwritten(Group(group_name), shape, dim, size, device.type());
  return at::empty({0}, device); // Inductor schedules an op by its result's device
}

at::Tensor pack(const at::Tensor& tensor, int64_t dim, int64_t num_ranks, int64_t slot_numel) {
  check_tensor(tensor);
  dim = wrap_dim(tensor.sizes(), dim);
  const Layout layout = make_layout(tensor.sizes(), tensor.itemsize(), dim, {}, num_ranks);
  const Slots slots = checked_slots(layout, tensor, slot_numel);
  const at::Tensor staging = allocate({num_ranks * slot_numel}, tensor.options());
  copy_rows(Direction::kPack, layout, slots, tensor.contiguous(), staging);
  return staging;
}

// With the checks of the reduce-scatter that it is for.
at::Tensor pack_shards(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    int64_t slot_numel,
    std::string_view group_name) {
  const Group group(group_name);
  ReduceScatter{tensor, dim, rows}.plan(group.member);
  compare_settings(group, tensor.device().type());
  return pack(tensor, dim, group.member.num_ranks, slot_numel);
}

at::Tensor unpack(
    const at::Tensor& staging, at::IntArrayRef shape, int64_t dim, int64_t num_ranks) {
  check_tensor(staging);
  TORCH_CHECK_VALUE(
      std::ranges::all_of(shape, [](int64_t length) { return length >= 0; }), "shape ", shape,
      " has a negative length");
  const Layout layout = make_layout(shape, staging.itemsize(), wrap_dim(shape, dim), {}, num_ranks);
  const Slots slots = checked_slots(layout, staging, staging.numel() / num_ranks);
  const at::Tensor output = allocate(shape, staging.options());
  copy_rows(Direction::kUnpack, layout, slots, staging.contiguous(), output);
  return output;
}

} // namespace

void enter_call(
    std::string_view kind,
    at::IntArrayRef shape,
    int64_t dim,
    at::ScalarType dtype,
    bool is_on_cpu,
    std::string_view group_name,
    bool is_prelude,
    at::IntArrayRef shard_rows) {
  const Group group(group_name);
  const at::DeviceType device = is_on_cpu ? at::kCPU : at::kCUDA;
  dim = wrap_dim(shape, dim);
  for (const int64_t rows : shard_rows) {
    at::DimVector shard(shape);
    shard[dim] = rows;
    check_unwritten(group, shard, dim, shape[dim], device);
  }
  if (shard_rows.empty()) {
    compare_settings(group, device);
  }
  staged::enter_call(group, device, {kind, shape, static_cast<size_t>(dim), dtype, is_prelude});
}

TORCH_LIBRARY_FRAGMENT(fused_gather, m) {
  define(
      m, "_take_shard", "Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str group_name",
      take_shard);
  define(
      m, "_pad_shard", "Tensor shard, int dim, SymInt size, SymInt slot_numel, str group_name",
      pad_shard);
  m.def(
      "_check_shard(SymInt[] shape, int dim, SymInt size, Device device, str group_name) -> Tensor",
      boxed(c10::DispatchKey::CompositeExplicitAutograd, check_shard_shape));
  m.def(
      "_enter_call(str kind, SymInt[] shape, int dim, ScalarType dtype, bool is_on_cpu, "
      "str group_name, bool is_prelude, SymInt[] shard_rows) -> ()",
      boxed(c10::DispatchKey::CompositeExplicitAutograd, enter_call));
  define(m, "_pack", "Tensor tensor, int dim, int num_ranks, SymInt slot_numel", pack);
  define(
      m, "_pack_shards", "Tensor tensor, int dim, SymInt rows, SymInt slot_numel, str group_name",
      pack_shards);
  define(m, "_unpack", "Tensor staging, SymInt[] shape, int dim, int num_ranks", unpack);
}

} // namespace fused_gather
