#include "plan/staging.h"

#include <c10/core/SymBool.h>

#include "plan/arguments.h"

namespace fused_gather {
namespace {

// A result keeps the unused end of its staging buffer for as long as it lives. That of a symbolic
// length, less than a row for each rank, is kept: a guard would cost a graph.
bool wastes_too_much(const c10::SymInt& staging_bytes, const c10::SymInt& full_bytes) {
  constexpr int64_t kFreeBytes = 4 << 10;
  return TORCH_STATICALLY_KNOWN_TRUE(
      (staging_bytes - full_bytes).sym_gt(full_bytes / 8 + kFreeBytes));
}

bool is_multiple(const c10::SymInt& value, int64_t unit) {
  return TORCH_STATICALLY_KNOWN_TRUE((value % unit).sym_eq(0));
}

c10::SymInt product(c10::SymIntArrayRef lengths) {
  c10::SymInt result = 1;
  for (const c10::SymInt& length : lengths) {
    result *= length;
  }
  return result;
}

} // namespace

c10::ScalarType wire_dtype(c10::ScalarType dtype) {
  const bool is_plain =
      dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble;
  return is_plain ? dtype : at::kByte;
}

Slots choose_slots(const Layout& layout, c10::Device device) {
  // Sending this much takes about as long as starting a collective.
  constexpr int64_t kLatencyBytes = 64 << 10;
  const Slots equal = Slots::equal(layout);
  const int64_t mean_bytes = layout.full_bytes() / layout.num_ranks;
  // NCCL's all-gather is worth some padding. gloo's copies everything twice, so loses to its
  // broadcasts on large shards even with none.
  const int64_t worthwhile_bytes =
      device.is_cuda() ? mean_bytes + mean_bytes / 4 : std::min(mean_bytes, 16 * kLatencyBytes);
  const bool tight = layout.is_ragged() && equal.stride_bytes > worthwhile_bytes + kLatencyBytes;
  return tight ? Slots::tight() : equal;
}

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

bool gathers_in_place(const Layout& layout, Slots slots) {
  return slots_are_in_place(layout, slots) &&
         (slots.is_tight() || !wastes_too_much(slots.total_bytes(layout), layout.full_bytes()));
}

TracedStaging trace_staging(
    c10::SymIntArrayRef full_shape, int64_t dim, int64_t item_bytes, int64_t num_ranks) {
  if (const auto shape = c10::asIntArrayRefSlowOpt(full_shape)) {
    const Layout layout = make_layout(*shape, item_bytes, dim, {}, num_ranks);
    const Slots slots = Slots::equal(layout);
    return {
        slots.stride_bytes / item_bytes, layout.shard_rows(0),
        layout.rows % num_ranks == 0 && slots.total_bytes(layout) == layout.full_bytes(),
        gathers_in_place(layout, slots)};
  }
  const c10::SymInt& size = full_shape[dim];
  const c10::SymInt outer = product(full_shape.slice(0, dim));
  const c10::SymInt inner = product(full_shape.slice(dim + 1));
  const c10::SymInt rows = (size + (num_ranks - 1)) / num_ranks;
  const c10::SymInt shard_numel = outer * rows * inner;
  const int64_t unit = kSlotAlignBytes / item_bytes;
  const bool is_aligned = is_multiple(shard_numel, unit);
  return {
      is_aligned ? shard_numel : (shard_numel + (unit - 1)) / unit * unit, rows,
      is_aligned && !size.is_symbolic() && is_multiple(size, num_ranks),
      is_aligned && TORCH_STATICALLY_KNOWN_TRUE(outer.sym_eq(1)) &&
          !wastes_too_much(shard_numel * (num_ranks * item_bytes), size * inner * item_bytes)};
}

} // namespace fused_gather
