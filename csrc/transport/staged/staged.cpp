#include "transport/staged/staged.h"

#include <ATen/record_function.h>

#include "plan/staging.h"
#include "row_copy/reduce.h"
#include "row_copy/row_copy.h"
#include "transport/direct/connection.h"
#include "transport/group_state.h"
#include "transport/settings.h"
#include "transport/staged/buffers.h"
#include "transport/staged/capture.h"
#include "transport/staged/finish.h"
#include "transport/staged/uneven.h"

namespace fused_gather::staged {
namespace {

// A group written in Python is sure to have only the collectives that stock DTensor uses.
Slots slots_for(const Group& group, const Layout& layout, at::Device device) {
  const Slots slots = choose_slots(layout, device);
  return slots.is_tight() && !group.backend(device.type()) ? Slots::equal(layout) : slots;
}

at::Tensor execute(
    const Group& group, const at::Tensor& shard, const AllGather::Plan& plan, bool async) {
  const Layout& layout = plan.layout;
  Slots slots = slots_for(group, layout, shard.device());
  const bool in_place = gathers_in_place(layout, slots);
  const bool by_piece = slots.is_tight();
  if (by_piece && in_place) {
    slots = Slots::exact();
  }

  const int64_t bytes = slots.total_bytes(layout);
  const at::Tensor staging =
      in_place ? allocate_in_place(shard, plan.output, bytes) : allocate_bytes(shard, bytes);
  Works works;
  if (by_piece) {
    const auto pieces = split_bytes(staging, layout, slots);
    fill_slot(pieces[group.member.rank], shard);
    works = broadcast_pieces(group, pieces, async);
  } else {
    at::Tensor slot = shard;
    if (!can_send_as_is(shard, slots.stride_bytes)) {
      slot = staging.narrow(0, slots.offset(layout, group.member.rank), slots.stride_bytes);
      fill_slot(slot, shard);
    }
    const at::ScalarType dtype = wire_dtype(shard.scalar_type());
    works = {group.all_gather(flatten_as(staging, dtype), flatten_as(slot, dtype), async)};
  }
  return finish_by_unpacking(
      shard, plan.output, layout, slots, in_place, staging, std::move(works), async);
}

std::vector<int64_t> piece_bytes(const Layout& layout) {
  std::vector<int64_t> counts(layout.num_ranks);
  for (int rank = 0; rank < layout.num_ranks; ++rank) {
    counts[rank] = layout.shard_bytes(rank);
  }
  return counts;
}

// gloo overflows in an average of float16 and drops NaN from a maximum. So this brings every rank's
// term here, and reduces them as the direct transport does.
at::Tensor reduce_on_arrival(
    const Group& group, const at::Tensor& input, const ReduceScatter::Plan& plan, bool async) {
  const Layout& layout = plan.layout;
  const int64_t bytes = layout.shard_bytes(group.member.rank);
  const at::Tensor sent = allocate_bytes(input, layout.full_bytes());
  copy_rows(Direction::kPack, layout, Slots::exact(), input.contiguous(), sent);
  const at::Tensor received = allocate_bytes(input, layout.num_ranks * bytes);
  Work work = group.all_to_all(
      received, sent, std::vector(layout.num_ranks, bytes), piece_bytes(layout), async);
  return finish_with_copy(
      input, plan.output, received, {work}, async,
      [bytes, num_ranks = layout.num_ranks, reduction = plan.reduction](auto& from, auto& to) {
        const at::Tensor on_host = from.cpu();
        const at::Tensor total =
            to.is_cpu() ? to : allocate(to.sizes(), to.options().device(at::kCPU));
        std::vector<const std::byte*> terms(num_ranks);
        for (int rank = 0; rank < num_ranks; ++rank) {
          terms[rank] = bytes_of(on_host) + rank * bytes;
        }
        reduce(reduction, to.scalar_type(), terms, mutable_bytes_of(total), bytes);
        if (!to.is_cpu()) {
          to.copy_(total);
        }
      });
}

at::Tensor execute(
    const Group& group, const at::Tensor& input, const ReduceScatter::Plan& plan, bool async) {
  if (plan.reduction != Reduction::kSum && group.backend_name(input.device().type()) == "gloo") {
    return reduce_on_arrival(group, input, plan, async);
  }
  using Op = c10d::ReduceOp;
  constexpr Op::RedOpType kOps[] = {Op::SUM, Op::AVG, Op::PRODUCT, Op::MIN, Op::MAX};
  const Op op = kOps[static_cast<int>(plan.reduction)];
  const at::ScalarType dtype = c10::toRealValueType(input.scalar_type());
  const Layout& layout = plan.layout;
  const Slots slots = slots_for(group, layout, input.device());

  at::Tensor staging = input;
  if (slots.is_tight() || !slots_are_in_place(layout, slots) ||
      !can_send_as_is(input, slots.total_bytes(layout))) {
    staging = allocate_bytes(input, slots.total_bytes(layout));
    copy_rows(Direction::kPack, layout, slots, input.contiguous(), staging);
  }

  if (!slots.is_tight()) {
    const at::Tensor slot = allocate_in_place(input, plan.output, slots.stride_bytes);
    Work work =
        group.reduce_scatter(flatten_as(slot, dtype), flatten_as(staging, dtype), op, async);
    return finish_in_place(input, plan.output, slot, {work}, async);
  }
  auto pieces = split_bytes(staging, layout, slots);
  for (at::Tensor& piece : pieces) {
    piece = flatten_as(piece, dtype);
  }
  Works works = reduce_pieces(group, pieces, op, async);
  return finish_with_copy(
      input, plan.output, pieces[group.member.rank], std::move(works), async, copy_bytes);
}

// The pieces of an all-to-all's input, end to end, after one pass over it at most.
at::Tensor pack_pieces(const at::Tensor& input, const AllToAll::Plan& plan) {
  const Layout& layout = plan.send;
  if (layout.is_concatenation()) {
    return flatten_as(input.contiguous(), at::kByte);
  }
  const at::Tensor staging = allocate_bytes(input, layout.full_bytes());
  if (input.is_contiguous()) {
    copy_rows(Direction::kPack, layout, Slots::exact(), input, staging);
    return staging;
  }
  int rank = 0;
  for (const at::Tensor& slot : split_bytes(staging, layout, Slots::exact())) {
    fill_slot(
        slot, input.narrow(plan.scatter_dim, layout.first_row(rank), layout.shard_rows(rank)));
    ++rank;
  }
  return staging;
}

at::Tensor execute(
    const Group& group, const at::Tensor& input, const AllToAll::Plan& plan, bool async) {
  const at::Tensor staging = allocate_bytes(input, plan.receive.full_bytes());
  Works works = {group.all_to_all(
      staging, pack_pieces(input, plan), piece_bytes(plan.receive), piece_bytes(plan.send), async)};
  return finish_by_unpacking(
      input, plan.output, plan.receive, Slots::exact(), plan.receive.is_concatenation(), staging,
      std::move(works), async);
}

const std::shared_ptr<Ledger>& ledger_of(const Group& group, at::DeviceType device) {
  GroupState& state = group.state();
  const size_t index = device != at::kCPU;
  state.ledger_opened[index].run([&] {
    const std::string& prefix = state.key_prefix;
    state.ledgers[index] = std::make_shared<Ledger>(
        group, device, prefix.empty() ? "" : c10::str(prefix, "calls/", index, "/"));
    if (!prefix.empty() && direct::hooks.watch_group) {
      direct::hooks.watch_group(group.name, group.operator->(), device == at::kCUDA);
    }
  });
  return state.ledgers[index];
}

template <typename T>
void note(const Group& group, at::DeviceType device, const T& call, const Claim& claim) {
  const auto& ledger = ledger_of(group, device);
  if (const auto entry = ledger->note(call, claim); entry.text && device == at::kCUDA) {
    Capture::add(ledger, entry);
  }
}

class Staged final : public Transport {
 public:
  explicit Staged(const Group& group) : group_(group) {}

  at::Tensor run(const AllGather& call, bool async) const override {
    return check_and_execute(call, async);
  }
  at::Tensor run(const ReduceScatter& call, bool async) const override {
    return check_and_execute(call, async);
  }
  at::Tensor run(const AllToAll& call, bool async) const override {
    return check_and_execute(call, async);
  }
  bool defers() const override {
    return true;
  }

 private:
  template <Call T>
  at::Tensor check_and_execute(const T& call, bool async) const {
    RECORD_FUNCTION("fused_gather::staged", c10::ArrayRef<const c10::IValue>());
    const at::Device device = call.input.device();
    compare_check_setting(group_, device.type());
    // The fake backend moves no data, so it would only ever report a mismatch.
    if (!check_setting() || group_.is_fake(device.type())) {
      const typename T::Plan plan = call.plan(group_.member);
      note(group_, device.type(), call, call.claim(plan, group_.member));
      return execute(group_, call.input, plan, async);
    }
    // One small exchange, and a second one if that shows a mismatch.
    const Proposal proposal(call, group_.member);
    const std::vector<Claim> claims = group_.exchange(proposal.claim(), device);
    if (!claims_fit(group_.member.num_ranks, [&](int rank) { return claims[rank]; })) {
      raise_mismatch(group_.name, group_.exchange(proposal.report(), device));
    }
    return execute(group_, call.input, proposal.plan(), async);
  }

  const Group& group_;
};

} // namespace

std::unique_ptr<Transport> make_transport(const Group& group) {
  return std::make_unique<Staged>(group);
}

void enter_call(const Group& group, at::DeviceType device, const GraphCall& call) {
  note(group, device, call, call.claim());
}

} // namespace fused_gather::staged
