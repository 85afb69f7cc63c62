"""The forward pass of a parallelized module, where a plain tensor counts as replicated.

A scope is a `TorchFunctionMode`, so what it does to a call is part of autograd's graph and of a
compiled one. A plain parameter thus gets a plain, whole gradient, on any thread.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fused_gather._dtensor import second_derivatives, specs
from fused_gather._dtensor.keep_sharded import own_functions
from fused_gather._dtensor.specs import map_tensors
from fused_gather._torch import names

_KEY = "fused_gather.scope"
_COPY_A_PROPERTY = "to", "type_as", "view_as", "reshape_as", "expand_as"
# These only describe their second tensor, or manage autograd.
COMPUTE_NOTHING = {
    *(*_COPY_A_PROPERTY, "new_tensor", "is_same_size"),
    *("__set__", "backward", "grad", "_has_compatible_shallow_copy_type"),
}
_ASSIGNMENTS = {
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
} | {"__iand__", "__ior__", "__ixor__", "iadd", "isub", "imul", "itruediv", "setitem"}


def is_write(name: str) -> bool:
    """Whether the function of that name writes to its first argument."""
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


class Scope(TorchFunctionMode):
    """Makes each plain tensor that meets a DTensor of this mesh a replicated one."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh = mesh
        # These two are set on entry, unless that was traced. Autograd's count of nodes by then:
        self._first_node: int | None = None
        # The hook that packed saved tensors by then.
        self._packer: Any = None

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The scope is off meanwhile."""
        name = _name_of(function)
        if name in COMPUTE_NOTHING:
            return function(*args, **kwargs)
        targets = specs.tensors_in([args[0] if is_write(name) and args else kwargs.get("out")])
        # A plain tensor stays one, so what is written to it must be whole.
        is_plain = len(targets) > 0 and not any([isinstance(x, DTensor) for x in targets])
        convert = _whole if is_plain else self._replicated
        return function(
            *map_tensors(convert, args), **{k: map_tensors(convert, v) for k, v in kwargs.items()}
        )

    def _replicated(self, tensor: Tensor) -> Tensor:
        # Torch takes a scalar as it is, but would give it a DTensor as its gradient.
        if isinstance(tensor, DTensor) or (tensor.dim() == 0 and not specs.requires_grad(tensor)):
            return tensor
        # In inference mode torch 2.11 would fail to detach the result.
        tensor = tensor if torch.is_grad_enabled() else tensor.detach()
        return DTensor.from_local(tensor, self.mesh, run_check=False)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _COPY_A_PROPERTY and _are_mixed(args):
            return _copy_property(function.__name__, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return self.call_eagerly(function, args, kwargs)
        if getattr(function, "__name__", "") == "unflatten":
            function = torch.unflatten  # Dynamo 2.11 cannot trace the method's call of super()
        # Dynamo shows us a checkpoint as one call, and would trace its body with the scope off.
        if len(args) > 0 and not isinstance(args[0], Tensor) and callable(args[0]):
            return function(lambda *a, **k: self.run(args[0], *a, **k), *args[1:], **kwargs)
        if self.takes(function, args, kwargs):
            return self.call(function, args, kwargs)
        return function(*args, **kwargs)

    def takes(self, function: Any, args: Any, kwargs: Any) -> bool:
        """A DTensor of another mesh, such as FSDP2's, may be among ranks with different inputs."""
        found = [x for x in specs.tensors_in([*args, *kwargs.values()]) if isinstance(x, DTensor)]
        return len(found) > 0 and all([x.device_mesh == self.mesh for x in found])

    def call_eagerly(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return function(*args)
        self._follow_checkpoint()
        if not torch.is_grad_enabled():
            own_functions.note_operands(args, kwargs)
        if name in COMPUTE_NOTHING or not self.takes(function, args, kwargs):
            return function(*args, **kwargs)
        first = names.next_sequence_number() if self._first_node is None else self._first_node
        # The plain tensors that an op makes for itself are alike on all ranks too.
        dispatcher = DTensor._op_dispatcher
        before = dispatcher._allow_implicit_replication
        dispatcher._allow_implicit_replication = True
        try:
            result = self.call(function, args, kwargs)
        finally:
            dispatcher._allow_implicit_replication = before
        self._claim([args[0] if result is None and args else result], first)
        return result

    def is_entered(self) -> bool:
        return any([type(x) is type(self) and x.mesh == self.mesh for x in names.function_modes()])

    def forward(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(forward, *args, **kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function in this scope, and later its backward pass and recomputation."""
        if self.is_entered():
            return function(*args, **kwargs)
        if torch.compiler.is_compiling():
            # Within a checkpoint Dynamo takes a graph's first entry to a mode for a side effect.
            names.allow_side_effects(_enter_and_leave, self)
            with self:
                return function(*args, **kwargs)
        scope = copy.copy(self)  # a module may be running on several threads
        scope._first_node = first = names.next_sequence_number()
        scope._packer = (names.saved_tensors_hooks(True) or (None,))[0]
        with scope:
            result = function(*args, **kwargs)
        scope._claim(names.pytree.tree_leaves(result), first)
        return result

    def _follow_checkpoint(self) -> None:
        """A checkpoint that starts in the scope recomputes when one of its tensors is unpacked."""
        if (hooks := names.saved_tensors_hooks(True)) is None or hooks[0] is self._packer:
            return
        # The hook notes its scopes. A scope that noted the hook would keep the checkpoint's inputs.
        if self not in (scopes := getattr(hooks[1], "followed_by", ())):
            unpack: Any = self.for_later(hooks[1])
            unpack.followed_by = *scopes, self
            names.pop_saved_tensors_hooks()
            names.push_saved_tensors_hooks(hooks[0], unpack)

    def for_later(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self.run, function)

    def _claim(self, results: list[Any], first: int) -> None:
        """Marks the nodes that lead to these results, from the one of that number on."""
        nodes: list[Any] = [x.grad_fn for x in specs.tensors_in(results)]
        while nodes:
            node = nodes.pop()
            if node is None or node._sequence_nr() < first or _KEY in node.metadata:
                continue
            if inputs := node.next_functions:  # a parameter's node outlives the pass
                node.metadata[_KEY] = self.mesh
                nodes += [each for each, _ in inputs]
                self.adapt(node)
            if hasattr(node, "run_function"):  # a reentrant checkpoint
                node.run_function = functools.partial(self.run, node.run_function)

    def adapt(self, node: Any) -> None:
        """For each node that autograd made in the scope."""
        if own_functions.is_models_own(node):
            own_functions.convert_gradients(node, self.mesh)
        second_derivatives.keep_graph(node)

    def __deepcopy__(self, memo: Any) -> "Scope":
        return self


@torch.compiler.assume_constant_result
def _name_of(function: Any) -> str:
    """Dynamo 2.14 cannot call the methods of a name that it has read itself."""
    return getattr(function, "__name__", "")


def _are_mixed(args: Any) -> bool:
    is_pair = len(args) > 1 and isinstance(args[1], Tensor)
    return is_pair and isinstance(args[0], DTensor) != isinstance(args[1], DTensor)


def _copy_property(name: str, tensor: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In inference mode both tensors would reach DTensor's dispatcher, which refuses the mix."""
    if name in ("to", "type_as"):
        return tensor.to(other.device, other.dtype, *args, **kwargs)
    return getattr(tensor, name.removesuffix("_as"))(other.shape)


def _enter_and_leave(scope: Scope) -> None:
    with scope:
        pass


def mesh_of(node: Any) -> DeviceMesh | None:
    """That of the scope in which autograd made this node."""
    return node.metadata.get(_KEY)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def scopes_of(module: nn.Module) -> tuple[Any, ...]:
    """A module that was pickled may hold None for one."""
    return tuple(filter(None, vars(module).get("_fused_gather_scopes", ())))


def enter_in_forward(module: nn.Module, scope: Any) -> None:
    """Has `scope.forward` call the module's. Hooks would miss a direct call of `forward`, and leave
    the scope on after an interrupt."""
    scopes = scopes_of(module)
    if any(type(each) is Scope and each.mesh == scope.mesh for each in scopes):
        return
    if not scopes:
        # One that is the instance's own stays, whatever class the module is given.
        kind = None if "forward" in vars(module) else type(module).__name__
        vars(module)["_fused_gather_forward"] = module.forward, kind
        module.forward = types.MethodType(_forward_of(type(module)), module)  # type: ignore[arg-type]
    vars(module)["_fused_gather_scopes"] = (*scopes, scope)


def replace_scopes(module: nn.Module, scope: Any) -> None:
    vars(module)["_fused_gather_scopes"] = (scope,)


def _forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, kind = self._fused_gather_forward
    # FSDP2 gives it another class. Dynamo could not read that of a class that it allows in graphs.
    if kind is not None and type(self).__name__ != kind:
        function = functools.partial(type(self).forward, self)
    for scope in self._fused_gather_scopes[1:]:
        function = functools.partial(scope.forward, self, function)
    return self._fused_gather_scopes[0].forward(self, function, *args, **kwargs)


def name_of_forward(class_name: str) -> str:
    return f"{class_name}_forward"


@functools.cache
def _forward_of(kind: Any) -> Any:
    """Dynamo keeps its graphs, and which sizes have varied, by the code object and its name."""
    code = _forward.__code__.replace(co_name=name_of_forward(kind.__name__))
    function: Any = types.FunctionType(code, globals(), "forward")
    function.__signature__ = inspect.signature(kind.forward)  # libraries read it
    return function
