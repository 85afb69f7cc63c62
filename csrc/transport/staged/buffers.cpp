#include "transport/staged/buffers.h"

#include "row_copy/row_copy.h"

namespace fused_gather::staged {

at::Tensor allocate_bytes(const at::Tensor& like, int64_t bytes) {
  return allocate({bytes}, like.options().dtype(at::kByte));
}

at::Tensor reinterpret(const at::Tensor& base, at::ScalarType dtype, at::IntArrayRef shape) {
  const auto offset_bytes = base.storage_offset() * static_cast<int64_t>(base.itemsize());
  const auto item_bytes = static_cast<int64_t>(c10::elementSize(dtype));
  // empty() and set_() would do, at ten times the cost, and a call makes several of these.
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(base.storage()), c10::DispatchKeySet(base.options().computeDispatchKey()),
      c10::scalarTypeToTypeMeta(dtype));
  result.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  result.unsafeGetTensorImpl()->set_storage_offset(offset_bytes / item_bytes);
  return result;
}

at::Tensor flatten_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return reinterpret(
      tensor, dtype, {static_cast<int64_t>(tensor.nbytes() / c10::elementSize(dtype))});
}

void copy_bytes(const at::Tensor& source, const at::Tensor& destination) {
  flatten_as(destination, at::kByte).copy_(flatten_as(source, at::kByte));
}

bool can_send_as_is(const at::Tensor& tensor, int64_t bytes) {
  return tensor.is_contiguous() && static_cast<int64_t>(tensor.nbytes()) == bytes &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kSlotAlignBytes == 0;
}

std::vector<at::Tensor> split_bytes(const at::Tensor& buffer, const Layout& layout, Slots slots) {
  std::vector<at::Tensor> pieces;
  for (int rank = 0; rank < layout.num_ranks; ++rank) {
    pieces.push_back(buffer.narrow(0, slots.offset(layout, rank), layout.shard_bytes(rank)));
  }
  return pieces;
}

void fill_slot(const at::Tensor& slot, const at::Tensor& shard) {
  if (const auto bytes = static_cast<int64_t>(shard.nbytes()); bytes < slot.numel()) {
    slot.slice(0, bytes).zero_();
  }
  if (shard.numel() > 0) {
    reinterpret(slot, shard.scalar_type(), shard.sizes()).copy_(shard);
  }
}

} // namespace fused_gather::staged
