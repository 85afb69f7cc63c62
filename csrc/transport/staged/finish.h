// From collectives that have started to the result: now, or with `async` at its wait_tensor.
#pragma once

#include "row_copy/row_copy.h"
#include "transport/staged/buffers.h"
#include "transport/staged/pending.h"

namespace fused_gather::staged {

inline at::Tensor finish(at::Tensor output, Works works, bool async) {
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
    const Output& planned,
    const at::Tensor& staging,
    Works works,
    bool async,
    Copy copy) {
  if (!async) {
    // Before the allocation, so that a backend's own temporaries are gone by then.
    wait_all(works);
  }
  const at::Tensor output = obtain(planned, like);
  if (async) {
    finish_on_wait(output, std::move(works), {staging, output}, [=] { copy(staging, output); });
  } else {
    copy(staging, output);
  }
  return output;
}

// Memory for collectives that fill `bytes` which start with the result. The caller's buffer serves
// unless it is too short for the padding.
inline at::Tensor allocate_in_place(const at::Tensor& like, const Output& planned, int64_t bytes) {
  const bool fits = planned.buffer && static_cast<int64_t>(planned.buffer->nbytes()) == bytes;
  return fits ? flatten_as(*planned.buffer, at::kByte) : allocate_bytes(like, bytes);
}

inline at::Tensor finish_in_place(
    const at::Tensor& like,
    const Output& planned,
    const at::Tensor& staging,
    Works works,
    bool async) {
  const at::Tensor result = reinterpret(staging, like.scalar_type(), planned.shape);
  if (planned.buffer == nullptr) {
    return finish(result, std::move(works), async);
  }
  if (staging.is_alias_of(*planned.buffer)) {
    return finish(*planned.buffer, std::move(works), async);
  }
  return finish_with_copy(like, planned, result, std::move(works), async, copy_bytes);
}

// The result of collectives that fill `staging`, which starts with the result if `in_place`.
inline at::Tensor finish_by_unpacking(
    const at::Tensor& like,
    const Output& planned,
    const Layout& layout,
    Slots slots,
    bool in_place,
    const at::Tensor& staging,
    Works works,
    bool async) {
  if (in_place) {
    return finish_in_place(like, planned, staging, std::move(works), async);
  }
  return finish_with_copy(
      like, planned, staging, std::move(works), async, [layout, slots](auto& from, auto& to) {
        copy_rows(Direction::kUnpack, layout, slots, from, to);
      });
}

} // namespace fused_gather::staged
