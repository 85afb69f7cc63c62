// The checks and descriptions that all collectives share. Each check raises ValueError.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>

#include "plan/layout.h"

namespace fused_gather {

// This rank's place in its group.
struct Member {
  int rank;
  int num_ranks;
};

// Every rank's length along a dim, under the name that the user gave them.
struct Sizes {
  at::IntArrayRef values;
  std::string_view name = "sizes";
};

// Raises unless this is a strided tensor on the CPU or a GPU.
void check_tensor(const at::Tensor& tensor);

// Raises if `dim` is out of range.
int64_t wrap_dim(at::IntArrayRef shape, int64_t dim);

at::DimVector shape_with(at::IntArrayRef shape, int64_t dim, int64_t rows);

// The layout of a tensor of this shape, split along `dim` by `sizes` or, if there are none, by
// torch.chunk. Raises if there is no such tensor or split.
Layout make_layout(
    at::IntArrayRef shape, int64_t item_bytes, int64_t dim, Sizes sizes, int64_t num_ranks);

// Raises unless the shard is as long along `dim` as the layout says. The message names the argument
// that holds the sizes, and the function that takes any.
void check_shard(
    at::IntArrayRef shape,
    int64_t dim,
    const Layout& layout,
    int rank,
    std::string_view sizes_name,
    std::string_view ragged_function);

// Raises unless this rank's shard has the length that a traced program assumed.
void check_expected_rows(int64_t rows, const Layout& layout, int rank);

std::string dtype_name(const at::Tensor& tensor);
// Such as "cpu float32[2, 3]".
std::string describe_tensor(const at::Tensor& tensor);
// Such as " with sizes [2, 5]", or nothing.
std::string describe_sizes(Sizes sizes);

} // namespace fused_gather
