"""Torch's private names. One that has moved fails where it is used, and not at import."""

import contextlib
import functools
import pkgutil
from typing import Any, NoReturn

import torch

from fused_gather._torch import unsupported


class Missing:
    """Stands for a name that this torch lacks. Any use of it raises."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(self._path.replace(":", "."), "is missing")

    def __getattr__(self, name: str) -> NoReturn:
        self()

    def __instancecheck__(self, instance: Any) -> NoReturn:
        self()


def find(path: str) -> Any:
    """Takes "module" or "module:attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Missing(path)


def inductor(path: str) -> Any:
    """Found late: Inductor's import takes seconds, and eager users never need it."""
    return find(f"torch._inductor.{path}")


@functools.cache
def symmetric_memory() -> Any:
    """Its import defines the pipelines' ops."""
    return find("torch.distributed._symmetric_memory")


def must_recompute(node: Any) -> bool:
    return find("torch._functorch.partitioners:must_recompute")(node)


def is_dynamos(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch._dynamo.")


def exists(name: Any) -> bool:
    return type(name) is not Missing


def require(*names: Any) -> None:
    """For names whose use would not raise, such as a class in a comparison."""
    for name in names:
        if not exists(name):
            name()


# Tracing
check = find("torch:_check")
check_value = find("torch:_check_value")
guard_or_false = find("torch.fx.experimental.symbolic_shapes:guard_or_false")
statically_known_true = find("torch.fx.experimental.symbolic_shapes:statically_known_true")
is_concrete_int = find("torch.fx.experimental.symbolic_shapes:is_concrete_int")
has_static_value = find("torch.fx.experimental.symbolic_shapes:has_static_value")
guard_scalar = find("torch.fx.experimental.symbolic_shapes:guard_scalar")
disable_tracing = find("torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing")
register_size = find("torch.fx.experimental.proxy_tensor:_sym_register")
get_proxy_mode = find("torch.fx.experimental.proxy_tensor:get_proxy_mode")
enable_python_dispatcher = find("torch._dispatch.python:enable_python_dispatcher")
FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = find("torch._subclasses.functional_tensor:FunctionalTensor")
FunctionalTensorMode = find("torch._subclasses.functional_tensor:FunctionalTensorMode")
TracingContext = find("torch._guards:TracingContext")
GlobalStateSource = find("torch._dynamo.source:GlobalStateSource")
lookup_backend = find("torch._dynamo:lookup_backend")
CompileContext = find("torch._guards:CompileContext")
ModularIndexing = find("torch.utils._sympy.functions:ModularIndexing")
FloorDiv = find("torch.utils._sympy.functions:FloorDiv")
ROUNDINGS = [find(f"torch.utils._sympy.functions:{way}ToInt") for way in ("Ceil", "Floor")]
TrackedSize = find("torch.fx.experimental.proxy_tensor:_SympyExprTrackerValue")
rebuild_size = find("torch.fx.experimental.proxy_tensor:_build_proxy_for_sym_expr")
DimDynamic = find("torch.fx.experimental.symbolic_shapes:DimDynamic")
is_key_excluded = find("torch._C:_dispatch_tls_is_dispatch_key_excluded")
current_fx_node = find("torch._dynamo.utils:get_current_node")
graph_break = find("torch._dynamo:graph_break")
dynamo_callback = find("torch._C._dynamo.eval_frame:get_eval_frame_callback")
comptime = find("torch._dynamo.comptime:comptime")
Tracer = find("torch._dynamo.symbolic_convert:InstructionTranslator")
overridable_functions = find("torch._dynamo.variables.torch:get_overridable_functions")
apply_function = find("torch._functorch.autograd_function:autograd_function_apply")
install_guard = find("torch._dynamo.guards:install_guard")
allow_side_effects = find(
    "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer"
)
FirstCallMode = find(
    "torch._functorch._aot_autograd.runtime_wrappers:_AnalyzeCustomOpInputOutputMode"
)
function_modes = find("torch.overrides:_get_current_function_mode_stack")
print_op = find("torch:ops.aten._print.default")
assert_async = find("torch:_assert_async")
flash_attention = find("torch:ops.aten._scaled_dot_product_flash_attention.default")
efficient_attention = find("torch:ops.aten._efficient_attention_forward.default")
safe_softmax = find("torch:_safe_softmax")
attention_backend = find("torch:_fused_sdp_choice")
cudnn_attention = find("torch:ops.aten._scaled_dot_product_cudnn_attention.default")
cudnn_attention_backward = find(
    "torch:ops.aten._scaled_dot_product_cudnn_attention_backward.default"
)
functorch_config = find("torch._functorch.config")
inductor_config = find("torch._inductor.config")

pytree = find("torch.utils._pytree")

composable_states = find("torch.distributed._composable_state:_module_state_mapping")

# Tensor subclasses
make_wrapper = find("torch:Tensor._make_wrapper_subclass")
hide_pointer = find("torch._C:_set_throw_on_mutable_data_ptr")
swap_tensors = find("torch._C:_swap_tensor_impl")
is_alias = find("torch._C:_is_alias_of")
DisableTorchFunction = find("torch._C:DisableTorchFunction")
DisableTorchFunctionSubclass = find("torch._C:DisableTorchFunctionSubclass")
are_functions_seen = find("torch._C:_is_torch_function_enabled")
DisableTorchDispatch = find("torch._C:_DisableTorchDispatch")
is_forward_ad_enabled = find("torch._C:_is_fwd_grad_enabled")

# Collectives
c10d = find("torch:ops._c10d_functional")
view_chunk_cat = find("torch._utils:_maybe_view_chunk_cat")
AsyncCollectiveTensor = find("torch.distributed._functional_collectives:AsyncCollectiveTensor")
wrap_or_wait = find("torch.distributed._functional_collectives:_maybe_wrap_tensor")
are_we_tracing = find("torch.distributed._functional_collectives:_are_we_tracing")
resolve_process_group = find("torch.distributed.distributed_c10d:_resolve_process_group")
registered_group_name = find("torch.distributed.distributed_c10d:_get_process_group_name")
detect_dma_connectivity = find("torch._C._distributed_c10d:_detect_dma_connectivity")
DeviceType = find("torch._C._autograd:DeviceType")
grouped_mm = find("torch:_grouped_mm")
scaled_mm = find("torch:_scaled_mm")
is_zero_tensor = find("torch:Tensor._is_zerotensor")
is_func_wrapper = find("torch._C._functorch:is_functorch_wrapped_tensor")
DisableFuncTorch = find("torch._C:_DisableFuncTorch")
SetExcluded = find("torch._C:_SetExcludeDispatchKeyGuard")

# Derivatives
are_transforms_active = find("torch._C:_are_functorch_transforms_active")
BelowAutograd = find("torch._C:_AutoDispatchBelowAutograd")
current_autograd_node = find("torch._C:_current_autograd_node")
# Neither `autograd.grad` nor one with `inputs`.
is_plain_backward = find("torch.autograd:_is_checkpoint_valid")
after_backward = find("torch.autograd:Variable._execution_engine.queue_callback")
foreach_mul = find("torch:_foreach_mul")
foreach_copy = find("torch:_foreach_copy_")
flatten = find("torch._utils:_flatten_dense_tensors")
unflatten = find("torch._utils:_unflatten_dense_tensors")
next_sequence_number = find("torch.autograd:_get_sequence_nr")
saved_tensors_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")
push_saved_tensors_hooks = find("torch._C._autograd:_push_saved_tensors_default_hooks")
pop_saved_tensors_hooks = find("torch._C._autograd:_pop_saved_tensors_default_hooks")

# Observers
CachingMode = find("torch.utils.checkpoint:_CachingTorchDispatchMode")
CachedMode = find("torch.utils.checkpoint:_CachedTorchDispatchMode")
disable_current_modes = find("torch.utils._python_dispatch:_disable_current_modes")
count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
# Public, but its package cannot be imported without numpy.
CommDebugMode = find("torch.distributed.tensor.debug:CommDebugMode")

# DTensor
StridedShard = find("torch.distributed.tensor.placement_types:_StridedShard")
local_tensor_mode = find("torch.distributed._local_tensor:local_tensor_mode")
clear_plan_cache = find("torch._C:_clear_DTensor_sharding_propagator_cache")
DispatchKey = find("torch._C:DispatchKey")
DTensorSpec = find("torch.distributed.tensor._dtensor_spec:DTensorSpec")
TensorMeta = find("torch.distributed.tensor._dtensor_spec:TensorMeta")
OpSchema = find("torch.distributed.tensor._op_schema:OpSchema")
OutputSharding = find("torch.distributed.tensor._op_schema:OutputSharding")
redistribute_local_tensor = find("torch.distributed.tensor._redistribute:redistribute_local_tensor")
correct_aliasing = find("torch.utils._python_dispatch:return_and_correct_aliasing")
has_native_op = find("torch._C:_dispatch_has_kernel")
has_native_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key")
storage_use_count = find("torch._C:_storage_Use_Count")
check_linalg_errors = find("torch:ops.aten._linalg_check_errors.default")
mesh_resources = find("torch.distributed.device_mesh:_mesh_resources")
# The slot itself, taken before enable() puts a hook on it.
stored_local_tensor = find("torch.distributed.tensor:DTensor._local_tensor.__get__")
# What enable() requires at once, since they would otherwise fail amid a model, on some ranks.
OF_DTENSOR = (
    *(StridedShard, local_tensor_mode, clear_plan_cache, DTensorSpec, TensorMeta, OpSchema),
    *(OutputSharding, redistribute_local_tensor, correct_aliasing, mesh_resources, wrap_or_wait),
    *(FakeTensor, FunctionalTensor, AsyncCollectiveTensor, are_we_tracing, are_transforms_active),
    *(current_autograd_node, next_sequence_number, current_fx_node, function_modes),
    *(has_native_op, has_native_kernel),
    *(is_key_excluded, storage_use_count, disable_current_modes, DisableFuncTorch, SetExcluded),
    *(saved_tensors_hooks, push_saved_tensors_hooks, pop_saved_tensors_hooks),
)


def is_in_function() -> bool:
    """Whether this is the forward pass of an autograd function, which turns both modes off."""
    return not is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def without_modes() -> Any:
    """`disable_current_modes`, which is slow even if there are none."""
    return disable_current_modes() if count_dispatch_modes() else contextlib.nullcontext()


def is_functionalizing() -> bool:
    """Whether ops on a FunctionalTensor can run here."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


@functools.cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@functools.cache
def written_arguments(op: Any) -> tuple[str, ...]:
    return tuple(x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write)


@functools.cache
def returned_arguments(op: Any) -> tuple[str, ...]:
    """Those that the op writes to, and returns."""
    written = [x for x in op._schema.arguments if x.name in written_arguments(op)]
    returned = [x.alias_info.before_set for x in op._schema.returns if x.alias_info]
    return tuple(x.name for alias in returned for x in written if x.alias_info.before_set == alias)


def bind(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, in the schema's order and with its defaults."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def has_hint(length: Any) -> bool:
    return isinstance(length, int) or length.node.has_hint()


def hint_of(length: Any) -> int:
    """Its value in the call that is being traced. It adds no guard."""
    return length if isinstance(length, int) else int(length.node.hint)


def is_symbolic(length: Any) -> bool:
    """Whether it may vary between calls of the graph that is being traced."""
    return not isinstance(length, int) and not has_static_value(length)
