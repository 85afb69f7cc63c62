#include "ops/autograd.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/variable_info.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "ops/nodes.h"

namespace fused_gather {
namespace {

using torch::autograd::variable_list;
using torch::autograd::VariableInfo;
using torch::dynamo::autograd::IValuePacker;

class Backward final : public torch::autograd::Node {
 public:
  Backward(const c10::OperatorHandle& op, const at::Tensor& input, Derivatives::Arguments arguments)
      : Node(torch::autograd::collect_next_edges(input)),
        op_(op),
        input_shape_(input.sym_sizes().vec()),
        arguments_(arguments.vec()) {
    // An `out` would keep this node alive, and such a call has no gradient.
    std::ranges::replace_if(arguments_, &c10::IValue::isTensor, c10::IValue());
  }

  void set_result(const at::Tensor& result) {
    result_ = VariableInfo(result);
  }

  std::string name() const override {
    return "FusedGatherBackward";
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    args.collect(op_name());
    args.collect(input_shape_);
    args.collect(result_);
    args.collect(arguments_);
  }

  variable_list apply_with_saved(
      const variable_list& grads, torch::dynamo::autograd::SwapSavedVariables& saved) override {
    saved.before(input_shape_);
    saved.before(result_);
    saved.before(arguments_);
    std::vector<c10::IValue> packed = {
        op_name(), IValuePacker<Shape>::pack(input_shape_),
        IValuePacker<VariableInfo>::pack(result_)};
    packed.insert(packed.end(), arguments_.begin(), arguments_.end());
    std::vector<at::TypePtr> schema;
    for (const c10::IValue& value : packed) {
      schema.push_back(value.type());
    }
    const auto& compiler = torch::dynamo::autograd::getPyCompilerInterface();
    const std::string function = compiler->bind_function(
        saved.get_py_compiler(), name(), apply_packed, schema, /*is_custom_function=*/true);
    const auto metadata = torch::dynamo::autograd::get_input_metadata(next_edges());
    variable_list results = compiler->call_function(
        saved.get_py_compiler(), "apply_functional", function, grads, packed,
        IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));
    saved.after(input_shape_);
    saved.after(result_);
    saved.after(arguments_);
    return results;
  }

 private:
  using Shape = std::vector<c10::SymInt>;

  std::string op_name() const {
    return c10::toString(op_.operator_name());
  }

  // A rank with no gradient still takes part in the collective.
  static at::Tensor or_zeros(const at::Tensor& grad, const VariableInfo& result) {
    at::OptionalDeviceGuard device;
    return grad.defined() ? grad : result.zeros(device);
  }

  variable_list apply(variable_list&& grads) override {
    return {derivatives.gradient(op_name(), or_zeros(grads[0], result_), arguments_, input_shape_)};
  }

  static variable_list apply_packed(
      const variable_list& grads, const std::vector<c10::IValue>& packed) {
    return {derivatives.gradient(
        packed[0].toStringRef(), or_zeros(grads[0], IValuePacker<VariableInfo>::unpack(packed[2])),
        Derivatives::Arguments(packed).slice(3), IValuePacker<Shape>::unpack(packed[1]))};
  }

  const c10::OperatorHandle op_;
  Shape input_shape_;
  std::vector<c10::IValue> arguments_;
  VariableInfo result_;
};

} // namespace

void autograd_kernel(
    const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor& input = given[0].toTensor();
  const at::Tensor tangent = input._fw_grad(/*level=*/0);
  const auto arguments = tangent.defined() ? given.slice(1).vec() : std::vector<c10::IValue>();
  const NodePointer node = torch::autograd::compute_requires_grad(input)
                               ? make_node<Backward>(op, input, given.slice(1))
                               : NodePointer();
  {
    const at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  const at::Tensor& result = stack->back().toTensor();
  if (!torch::autograd::isDifferentiableType(result.scalar_type())) {
    return;
  }
  if (node) {
    static_cast<Backward&>(*node).set_result(result);
    attach(node, result);
  }
  if (tangent.defined()) {
    result._set_fw_grad(
        derivatives.tangent(c10::toString(op.operator_name()), tangent, arguments), /*level=*/0,
        /*is_inplace_op=*/false);
  }
}

} // namespace fused_gather
