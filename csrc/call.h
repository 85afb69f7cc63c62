// One rank's arguments to a collective: what they mean, and whether they are valid.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <vector>

#include "layout.h"

namespace fused_gather {

enum class Kind { kGather, kReduceScatter };
enum class Reduction { kSum, kAvg, kProduct, kMin, kMax };

// Raises unless this is a strided tensor on a device that the build supports.
void check_tensor(const at::Tensor& tensor);

// Raises if `dim` is out of range.
int64_t wrap_dim(const at::Tensor& tensor, int64_t dim);

// The layout of a tensor like this one, but `size` long along `dim`, split by `sizes` or, if
// there are none, by torch.chunk. Raises if there is no such tensor or split.
Layout make_layout(
    const at::Tensor& like, int64_t dim, int64_t size, at::IntArrayRef sizes, int64_t num_ranks);

// Raises unless this rank's shard has the length that a traced program assumed.
void check_expected_rows(int64_t rows, const Layout& layout, int rank);

// A call that passed its checks.
struct Plan {
  Layout layout;
  int64_t dim;
  Reduction reduction;
  at::DimVector output_shape;
};

// The arguments as given, which may be anything.
struct Call {
  Kind kind;
  const at::Tensor& input;
  int64_t dim;
  // The output's length along `dim`.
  int64_t output_rows;
  at::IntArrayRef sizes;
  std::string_view reduction;

  // Raises if the arguments are wrong, as far as this rank can tell alone.
  Plan plan(int rank, int num_ranks) const;
  // A hash, never 0, of everything that must be equal on all ranks.
  uint64_t digest(const Plan& plan) const;
  std::string describe() const;
};

} // namespace fused_gather
