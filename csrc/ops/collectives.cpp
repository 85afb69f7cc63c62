// The collectives' ops, for CPU and CUDA alike.
#include "ops/define.h"
#include "transport/lengths.h"
#include "transport/transport.h"

namespace fused_gather {
namespace {

// An op's `started` overload is what a compiled graph runs. It must pass through wait_tensor, and
// is flat because Inductor cannot order the strides of a wait_tensor with an unbacked size.
enum class Form { kPlain, kStarted };

template <Form kForm, Call T>
at::Tensor run(const T& call, bool async_op, std::string_view group_name) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Group group(group_name);
  const bool started = kForm == Form::kStarted;
  const at::Tensor result = route(group, call.input.device())->run(call, async_op || started);
  return started ? result.view(-1) : result;
}

template <Form kForm>
at::Tensor all_gather(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    at::IntArrayRef sizes,
    std::string_view grad,
    bool async_op,
    std::string_view group_name) {
  return run<kForm>(AllGather{shard, dim, size, sizes, grad}, async_op, group_name);
}

template <Form kForm>
at::Tensor reduce_scatter(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view op,
    bool async_op,
    std::string_view group_name) {
  return run<kForm>(ReduceScatter{tensor, dim, rows, sizes, op}, async_op, group_name);
}

template <Form kForm>
at::Tensor all_to_all(
    const at::Tensor& tensor,
    int64_t gather_dim,
    int64_t size,
    int64_t scatter_dim,
    int64_t rows,
    at::IntArrayRef send_sizes,
    at::IntArrayRef recv_sizes,
    bool async_op,
    std::string_view group_name) {
  return run<kForm>(
      AllToAll{tensor, gather_dim, size, scatter_dim, rows, send_sizes, recv_sizes}, async_op,
      group_name);
}

at::Tensor all_gather_lengths(
    const at::Tensor& shard, int64_t dim, std::string_view grad, std::string_view group_name) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return exchange_lengths(Group(group_name), AllGatherLengths{shard, dim, grad}, /*num_values=*/1);
}

at::Tensor all_to_all_lengths(
    const at::Tensor& tensor,
    int64_t gather_dim,
    int64_t scatter_dim,
    at::IntArrayRef send_sizes,
    std::string_view group_name) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Group group(group_name);
  return exchange_lengths(
      group, AllToAllLengths{tensor, gather_dim, scatter_dim, send_sizes}, group.member.num_ranks);
}

at::Tensor gather_unpad(
    const at::Tensor& shard, int64_t dim, int64_t size, std::string_view group_name) {
  return run<Form::kPlain>(AllGather{shard, dim, size}, /*async_op=*/false, group_name);
}

// An `out` that is not dense is filled from a temporary, and so cannot be left to a wait.
template <Call T>
const at::Tensor& run_into(const T& call, bool async_op, std::string_view group_name) {
  const at::Tensor& out = *call.out;
  out.unsafeGetTensorImpl()->bump_version();
  const at::Tensor result = run<Form::kPlain>(call, async_op && is_dense(out), group_name);
  return is_dense(out) ? out : out.copy_(result);
}

// What torch does to the input of any other op: see define_into().
at::Tensor resolved(const at::Tensor& input) {
  return input.is_conj() || input.is_neg() || input._is_zerotensor() ? input.clone() : input;
}

at::Tensor all_gather_into(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    at::IntArrayRef sizes,
    std::string_view grad,
    const at::Tensor& out,
    bool async_op,
    std::string_view group_name) {
  return run_into(AllGather{resolved(shard), dim, size, sizes, grad, &out}, async_op, group_name);
}

at::Tensor reduce_scatter_into(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view op,
    const at::Tensor& out,
    bool async_op,
    std::string_view group_name) {
  return run_into(
      ReduceScatter{resolved(tensor), dim, rows, sizes, op, &out}, async_op, group_name);
}

// These two are the `started` overloads under the names that older saved programs use.
at::Tensor all_gather_flat(
    const at::Tensor& shard,
    int64_t dim,
    int64_t size,
    at::IntArrayRef sizes,
    std::string_view group_name) {
  return all_gather<Form::kStarted>(shard, dim, size, sizes, "sum", true, group_name);
}

at::Tensor reduce_scatter_flat(
    const at::Tensor& tensor,
    int64_t dim,
    int64_t rows,
    at::IntArrayRef sizes,
    std::string_view op,
    std::string_view group_name) {
  return reduce_scatter<Form::kStarted>(tensor, dim, rows, sizes, op, true, group_name);
}

// The result does not follow from the arguments. Without this tag, tracing would run the op on a
// rank whose input is a constant.
const std::vector<at::Tag> kCommunicates = {at::Tag::nondeterministic_seeded};

template <typename Kernel>
void define_collective(
    torch::Library& library,
    const std::string& name,
    const std::string& arguments,
    Kernel plain,
    Kernel started) {
  define(library, name, arguments + ", str group_name", plain, kCommunicates);
  define(library, name + ".started", arguments + ", str group_name", started);
}

// For a lazy view as `out`, torch would pass a temporary and copy that back on return: before an
// asynchronous call has filled it, and past our checks. So these ops get such views as they are.
template <typename Kernel>
void define_into(
    torch::Library& library, const char* name, const std::string& arguments, Kernel kernel) {
  define(
      library, name, arguments + ", Tensor(a!) out, bool async_op, str group_name", kernel,
      kCommunicates);
  using Key = c10::DispatchKey;
  for (const Key key : {Key::Conjugate, Key::Negative, Key::ZeroTensor}) {
    library.impl(name, torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

} // namespace

TORCH_LIBRARY(fused_gather, m) {
  define(
      m, "gather_unpad", "Tensor shard, int dim, SymInt size, str group_name", gather_unpad,
      kCommunicates);
  define_collective(
      m, "_all_gather",
      "Tensor shard, int dim, SymInt size, SymInt[] sizes, str grad, bool async_op",
      all_gather<Form::kPlain>, all_gather<Form::kStarted>);
  define_collective(
      m, "_reduce_scatter",
      "Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str op, bool async_op",
      reduce_scatter<Form::kPlain>, reduce_scatter<Form::kStarted>);
  define_collective(
      m, "_all_to_all",
      "Tensor tensor, int gather_dim, SymInt size, int scatter_dim, SymInt rows, "
      "SymInt[] send_sizes, SymInt[] recv_sizes, bool async_op",
      all_to_all<Form::kPlain>, all_to_all<Form::kStarted>);
  define_collective(
      m, "_all_gather_lengths", "Tensor shard, int dim, str grad", all_gather_lengths,
      all_gather_lengths);
  define_collective(
      m, "_all_to_all_lengths",
      "Tensor tensor, int gather_dim, int scatter_dim, SymInt[] send_sizes", all_to_all_lengths,
      all_to_all_lengths);
  define_into(
      m, "_all_gather_into", "Tensor shard, int dim, SymInt size, SymInt[] sizes, str grad",
      all_gather_into);
  define_into(
      m, "_reduce_scatter_into", "Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str op",
      reduce_scatter_into);
  define(
      m, "_all_gather_flat", "Tensor shard, int dim, SymInt size, SymInt[] sizes, str group_name",
      all_gather_flat);
  define(
      m, "_reduce_scatter_flat",
      "Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str op, str group_name",
      reduce_scatter_flat);
}

} // namespace fused_gather
