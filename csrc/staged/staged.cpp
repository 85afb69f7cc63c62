#include "staged/staged.h"

#include <ATen/record_function.h>

#include "agreement.h"
#include "row_copy/row_copy.h"
#include "settings.h"
#include "staged/pending.h"
#include "staged/uneven.h"

namespace fused_gather::staged {
namespace {

// A tensor, not a view, on the memory of `base` from its first byte on.
at::Tensor reinterpret(const at::Tensor& base, at::ScalarType dtype, at::IntArrayRef shape) {
  const auto offset_bytes = base.storage_offset() * static_cast<int64_t>(base.itemsize());
  const auto item_bytes = static_cast<int64_t>(c10::elementSize(dtype));
  return at::empty({0}, base.options().dtype(dtype))
      .set_(base.storage(), offset_bytes / item_bytes, shape);
}

at::Tensor flatten_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return reinterpret(
      tensor, dtype, {static_cast<int64_t>(tensor.nbytes() / c10::elementSize(dtype))});
}

at::Tensor allocate_bytes(const at::Tensor& like, int64_t bytes) {
  return allocate({bytes}, like.options().dtype(at::kByte));
}

bool can_send_as_is(const at::Tensor& tensor, int64_t bytes) {
  return tensor.is_contiguous() && static_cast<int64_t>(tensor.nbytes()) == bytes &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kSlotAlignBytes == 0;
}

// One padded collective, unless a ragged split is cheaper with one collective for each rank.
Slots choose_slots(const Layout& layout, const at::Tensor& input) {
  // Sending this much takes about as long as starting a collective.
  constexpr int64_t kLatencyBytes = 64 << 10;
  const Slots equal = Slots::equal(layout);
  const int64_t mean_bytes = layout.full_bytes() / layout.num_ranks;
  // NCCL's all-gather is worth some padding. gloo's copies everything twice, so loses to its
  // broadcasts on large shards even with none.
  const int64_t worthwhile_bytes =
      input.is_cuda() ? mean_bytes + mean_bytes / 4 : std::min(mean_bytes, 16 * kLatencyBytes);
  const bool tight = layout.is_ragged() && equal.stride_bytes > worthwhile_bytes + kLatencyBytes;
  return tight ? Slots::tight() : equal;
}

// Whether every shard's slot starts where the shard starts in the full tensor.
bool slots_are_in_place(const Layout& layout, Slots slots) {
  if (!layout.is_concatenation()) {
    return false;
  }
  for (int rank = 0; rank < layout.num_ranks; ++rank) {
    const int64_t start = layout.outer * layout.row_bytes * layout.first_row(rank);
    const bool in_place =
        slots.is_tight() ? start % kSlotAlignBytes == 0 : start == slots.offset(layout, rank);
    if (!in_place && layout.shard_bytes(rank) > 0) {
      return false;
    }
  }
  return true;
}

// Each rank's shard within a byte buffer that has tight slots, or is the full tensor itself.
std::vector<at::Tensor> split_bytes(const at::Tensor& buffer, const Layout& layout, bool in_place) {
  std::vector<at::Tensor> pieces;
  int64_t start = 0;
  for (int rank = 0; rank < layout.num_ranks; start += layout.shard_bytes(rank++)) {
    const int64_t offset = in_place ? start : Slots::tight_offset(rank, start);
    pieces.push_back(buffer.narrow(0, offset, layout.shard_bytes(rank)));
  }
  return pieces;
}

at::Tensor finish(at::Tensor output, Works works, bool async) {
  if (async) {
    finish_on_wait(output, std::move(works));
  } else {
    wait_all(works);
  }
  return output;
}

// The same, where the result is copy(staging, output) once the collectives are done.
template <typename Copy>
at::Tensor finish_with_copy(
    const at::Tensor& like,
    const Plan& plan,
    const at::Tensor& staging,
    Works works,
    bool async,
    Copy copy) {
  if (!async) {
    // Before the allocation, so that a backend's own temporaries are gone by then.
    wait_all(works);
  }
  const at::Tensor output = allocate(plan.output_shape, like.options());
  if (async) {
    finish_on_wait(output, std::move(works), {staging, output}, [=] { copy(staging, output); });
  } else {
    copy(staging, output);
  }
  return output;
}

at::Tensor gather(const Group& group, const at::Tensor& shard, const Plan& plan, bool async) {
  const Layout& layout = plan.layout;
  const Slots slots = choose_slots(layout, shard);
  // The result keeps its slack for as long as it lives.
  constexpr int64_t kFreeSlackBytes = 4 << 10;
  const int64_t slack_bytes = slots.total_bytes(layout) - layout.full_bytes();
  const bool in_place =
      slots_are_in_place(layout, slots) &&
      (slots.is_tight() || slack_bytes <= layout.full_bytes() / 8 + kFreeSlackBytes);

  const at::Tensor staging = allocate_bytes(
      shard, in_place && slots.is_tight() ? layout.full_bytes() : slots.total_bytes(layout));
  Works works;
  if (slots.is_tight()) {
    const auto pieces = split_bytes(staging, layout, in_place);
    fill_slot(pieces[group->getRank()], shard);
    works = broadcast_pieces(group, pieces, async);
  } else if (can_send_as_is(shard, slots.stride_bytes)) {
    works = {all_gather(group, staging, flatten_as(shard, at::kByte), async)};
  } else {
    const at::Tensor slot =
        staging.narrow(0, slots.offset(layout, group->getRank()), slots.stride_bytes);
    fill_slot(slot, shard);
    works = {all_gather(group, staging, slot, async)};
  }

  if (in_place) {
    return finish(
        reinterpret(staging, shard.scalar_type(), plan.output_shape), std::move(works), async);
  }
  return finish_with_copy(
      shard, plan, staging, std::move(works), async, [layout, slots](auto& from, auto& to) {
        copy_rows(Direction::kUnpack, layout, slots, from, to);
      });
}

at::Tensor scatter(const Group& group, const at::Tensor& input, const Plan& plan, bool async) {
  using Op = c10d::ReduceOp;
  constexpr Op::RedOpType kOps[] = {Op::SUM, Op::AVG, Op::PRODUCT, Op::MIN, Op::MAX};
  const Op op = kOps[static_cast<int>(plan.reduction)];
  const at::ScalarType wire_dtype = c10::toRealValueType(input.scalar_type());
  const Layout& layout = plan.layout;
  const Slots slots = choose_slots(layout, input);

  at::Tensor staging = input;
  if (slots.is_tight() || !slots_are_in_place(layout, slots) ||
      !can_send_as_is(input, slots.total_bytes(layout))) {
    staging = allocate_bytes(input, slots.total_bytes(layout));
    copy_rows(Direction::kPack, layout, slots, input.contiguous(), staging);
  }

  if (!slots.is_tight()) {
    const at::Tensor slot = allocate_bytes(input, slots.stride_bytes);
    Work work = reduce_scatter(
        group, flatten_as(slot, wire_dtype), flatten_as(staging, wire_dtype), op, async);
    return finish(reinterpret(slot, input.scalar_type(), plan.output_shape), {work}, async);
  }
  auto pieces = split_bytes(staging, layout, /*in_place=*/false);
  for (at::Tensor& piece : pieces) {
    piece = flatten_as(piece, wire_dtype);
  }
  Works works = reduce_pieces(group, pieces, op, async);
  return finish_with_copy(
      input, plan, pieces[group->getRank()], std::move(works), async,
      [](auto& from, auto& to) { flatten_as(to, from.scalar_type()).copy_(from); });
}

// There is nothing to send, but a peer's compiled graph may run the collective all the same.
at::Tensor run_empty(const Group& group, const Call& call, const Plan& plan) {
  const at::Tensor nothing = allocate_bytes(call.input, 0);
  wait_all(
      {call.kind == Kind::kGather
           ? all_gather(group, nothing, nothing, /*async=*/false)
           : reduce_scatter(group, nothing, nothing, c10d::ReduceOp::SUM, /*async=*/false)});
  return allocate(plan.output_shape, call.input.options());
}

// Costs one small exchange, and a second one if that shows a mismatch.
Plan plan_together(const Group& group, const Call& call) {
  const Proposal proposal(call, group->getRank(), group->getSize());
  const at::Device device = call.input.device();
  for (const uint64_t digest : exchange(group, proposal.digest(), device)) {
    if (!proposal.agrees_with(digest)) {
      raise_mismatch(group->getGroupName(), exchange(group, proposal.report(), device));
    }
  }
  return proposal.plan();
}

} // namespace

void fill_slot(const at::Tensor& slot, const at::Tensor& shard) {
  if (const auto bytes = static_cast<int64_t>(shard.nbytes()); bytes < slot.numel()) {
    slot.slice(0, bytes).zero_();
  }
  if (shard.numel() > 0) {
    reinterpret(slot, shard.scalar_type(), shard.sizes()).copy_(shard);
  }
}

at::Tensor run(const Group& group, const Call& call, bool async) {
  RECORD_FUNCTION("fused_gather::staged", c10::ArrayRef<const c10::IValue>());
  // The fake backend moves no data, so it would only ever report a mismatch.
  const bool check = check_setting() && backend_name(group, call.input.device().type()) != "fake";
  const Plan plan =
      check ? plan_together(group, call) : call.plan(group->getRank(), group->getSize());
  if (plan.layout.full_bytes() == 0) {
    return run_empty(group, call, plan);
  }
  return call.kind == Kind::kGather ? gather(group, call.input, plan, async)
                                    : scatter(group, call.input, plan, async);
}

} // namespace fused_gather::staged
