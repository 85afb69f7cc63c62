// The parts of a tensor that travel in one step.
#pragma once

#include <ATen/Parallel.h>

#include "row_copy/row_copy.h"
#include "transport/direct/copier.h"

namespace fused_gather::direct {

// The bytes of one rank's shard that travel in one step.
struct Piece {
  const Layout& layout;
  int rank;
  int64_t begin;
  int64_t end;

  Piece(const Layout& layout, int rank, int64_t step, int64_t step_bytes)
      : layout(layout),
        rank(rank),
        begin(std::min(step * step_bytes, layout.shard_bytes(rank))),
        end(std::min(begin + step_bytes, layout.shard_bytes(rank))) {}

  // Calls visit(copier, piece_offset, full_offset, bytes) for each run, on torch's threads.
  template <typename Visit>
  void for_each_run(bool streaming, Visit visit) const {
    at::parallel_for(begin, end, kCpuGrainBytes, [&](int64_t from, int64_t to) {
      const Copier copier(streaming);
      layout.for_each_run(rank, from, to, [&](int64_t shard_at, int64_t full_at, int64_t bytes) {
        visit(copier, shard_at - begin, full_at, bytes);
      });
    });
  }
  void read(const std::byte* full, std::byte* piece, bool streaming) const {
    for_each_run(streaming, [=](const Copier& copier, int64_t at, int64_t full_at, int64_t bytes) {
      copier.copy(piece + at, full + full_at, bytes);
    });
  }
  void write(const std::byte* piece, std::byte* full, bool streaming) const {
    for_each_run(streaming, [=](const Copier& copier, int64_t at, int64_t full_at, int64_t bytes) {
      copier.copy(full + full_at, piece + at, bytes);
    });
  }
};

// Part of a strided tensor, read as the bytes that it would have if it were contiguous.
class StridedBytes {
 public:
  // tensor.narrow(narrowed_dim, start, rows), without the cost of making that view.
  StridedBytes(const at::Tensor& tensor, int64_t narrowed_dim, int64_t start, int64_t rows)
      : data_(bytes_of(tensor)), run_bytes_(tensor.element_size()) {
    if (tensor.numel() > 0) {
      data_ += start * tensor.stride(narrowed_dim) * tensor.element_size();
    }
    for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
      const Dim next = {
          dim == narrowed_dim ? rows : tensor.size(dim),
          tensor.stride(dim) * tensor.element_size()};
      if (dims_.empty() && next.stride_bytes == run_bytes_) {
        run_bytes_ *= next.size;
      } else if (next.size != 1) {
        dims_.push_back(next);
      }
    }
  }

  // Copies bytes [begin, begin + bytes).
  void read(const Copier& copier, int64_t begin, int64_t bytes, std::byte* to) const {
    while (bytes > 0) {
      const int64_t within = begin % run_bytes_;
      const std::byte* from = data_ + within;
      int64_t run = begin / run_bytes_;
      for (const Dim& dim : dims_) {
        from += run % dim.size * dim.stride_bytes;
        run /= dim.size;
      }
      // Runs along the innermost dim need no further division.
      int64_t runs =
          dims_.empty() || within != 0 ? 1 : dims_[0].size - begin / run_bytes_ % dims_[0].size;
      for (; runs > 0 && bytes > 0; --runs, from += dims_.empty() ? 0 : dims_[0].stride_bytes) {
        const int64_t count = std::min(run_bytes_ - within, bytes);
        copier.copy(to, from, count);
        to += count;
        begin += count;
        bytes -= count;
      }
    }
  }

 private:
  struct Dim {
    int64_t size;
    int64_t stride_bytes;
  };

  const std::byte* data_;
  int64_t run_bytes_;
  // Those outside a run, innermost first.
  c10::SmallVector<Dim, 4> dims_;
};

} // namespace fused_gather::direct
