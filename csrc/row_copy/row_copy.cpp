#include "row_copy/row_copy.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>

#include "row_copy/launch.h"

namespace fused_gather {
namespace {

template <typename Map>
void copy_on_cpu(const Map& map, const std::byte* source, std::byte* destination) {
  at::parallel_for(0, map.destination_bytes(), kCpuGrainBytes, [&](int64_t at, int64_t end) {
    while (at < end) {
      const Run<int64_t> run = map.locate(at);
      const int64_t bytes = std::min(run.bytes, end - at);
      if (run.is_padding()) {
        std::memset(destination + at, 0, bytes);
      } else {
        std::memcpy(destination + at, source + run.source, bytes);
      }
      at += bytes;
    }
  });
}

// The same bytes by one strided copy for each rank, in the widest integers that all offsets allow.
void copy_with_torch(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const at::Tensor& source,
    const at::Tensor& destination) {
  const bool packs = direction == Direction::kPack;
  const auto first_byte = [](const at::Tensor& tensor) {
    return tensor.storage_offset() * tensor.element_size();
  };
  const int64_t offsets = 8 | layout.row_bytes | first_byte(source) | first_byte(destination) |
                          reinterpret_cast<intptr_t>(bytes_of(source)) |
                          reinterpret_cast<intptr_t>(bytes_of(destination));
  const int64_t unit = offsets & -offsets;
  const at::ScalarType dtype = unit == 8   ? at::kLong
                               : unit == 4 ? at::kInt
                               : unit == 2 ? at::kShort
                                           : at::kByte;
  const auto lines = [&](const at::Tensor& base, int64_t start, int64_t count, int64_t width,
                         int64_t pitch) {
    return at::empty({0}, base.options().dtype(dtype))
        .set_(
            base.storage(), (first_byte(base) + start) / unit, {count, width / unit},
            {pitch / unit, 1});
  };

  for (int rank = 0; rank < layout.num_ranks; ++rank) {
    const int64_t width = layout.shard_rows(rank) * layout.row_bytes;
    const int64_t slot_start = slots.offset(layout, rank);
    if (width > 0) {
      const at::Tensor slot =
          lines(packs ? destination : source, slot_start, layout.outer, width, width);
      const at::Tensor shard = lines(
          packs ? source : destination, layout.first_row(rank) * layout.row_bytes, layout.outer,
          width, layout.line_bytes());
      packs ? slot.copy_(shard) : shard.copy_(slot);
    }
    const int64_t padding_start = slot_start + layout.shard_bytes(rank);
    if (const int64_t bytes = slots.offset(layout, rank + 1) - padding_start; packs && bytes > 0) {
      lines(destination, padding_start, 1, bytes, bytes).zero_();
    }
  }
}

void warn_of_missing_kernel(const std::string& why) {
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    TORCH_WARN(
        "fused_gather copies rows with torch's own ops, which are slower than its kernel: ", why);
  }
}

// Faulting in fresh memory 4 KiB at a time costs more than copying into it.
void advise_huge_pages(const at::Tensor& tensor) {
  constexpr int64_t kHugePageBytes = 2 << 20;
  const auto address = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  const int64_t begin = round_up(address, kHugePageBytes);
  const int64_t end = (address + static_cast<int64_t>(tensor.nbytes())) & -kHugePageBytes;
  if (begin < end) {
    // Only advice: where the kernel refuses it, the copy is slower and no less right.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
}

} // namespace

void copy_rows(
    Direction direction,
    const Layout& layout,
    Slots slots,
    const at::Tensor& source,
    const at::Tensor& destination) {
  RECORD_FUNCTION(
      direction == Direction::kPack ? "fused_gather::pack" : "fused_gather::unpack",
      std::vector<c10::IValue>{layout.full_bytes()});
  if (layout.full_bytes() == 0) {
    destination.zero_();
    return;
  }
  if (source.is_cuda()) {
    if (const auto why_not = launch_kernel(
            direction, layout, slots, bytes_of(source), mutable_bytes_of(destination),
            source.device())) {
      warn_of_missing_kernel(*why_not);
      copy_with_torch(direction, layout, slots, source, destination);
    }
  } else if (kernel_status().pretend_missing_on_cpu) {
    warn_of_missing_kernel(kernel_status().why_missing);
    copy_with_torch(direction, layout, slots, source, destination);
  } else {
    with_byte_map<int64_t, kMaxRaggedRanks>(direction, layout, slots, [&](const auto& map) {
      copy_on_cpu(map, bytes_of(source), mutable_bytes_of(destination));
    });
  }
}

at::Tensor allocate(at::IntArrayRef shape, const at::TensorOptions& options) {
  at::Tensor tensor = at::empty(shape, options);
  if (tensor.is_cpu()) {
    advise_huge_pages(tensor);
  }
  return tensor;
}

} // namespace fused_gather
