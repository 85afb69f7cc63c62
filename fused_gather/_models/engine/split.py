"""A split tensor in eager mode: a DTensor that also keeps its shard, with that shard's history.

Rules compute on the shards, so autograd records plain ops and no length needs a plan. What no rule
sees, such as a model's own autograd function, still gets a DTensor of the whole's shape whose
gradient leads to the shard. So nothing can take a shard for the whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import second_derivatives, specs
from fused_gather._dtensor.ops import scalars
from fused_gather._dtensor.tracing import guards
from fused_gather._models.engine.grid import Dims, Grid, placements_of
from fused_gather._models.engine.layouts import Layout
from fused_gather._native import native
from fused_gather._torch import names


class Split(DTensor):
    __slots__ = ()
    shard: Tensor
    form: Layout  # `layout` is torch's
    dims: Dims
    grid: Grid
    # Whether the shard has the tensor's history, and whether it got that from the tensor.
    is_linked = is_adopted = False
    # What it shares with its views, once it has any: see aliases.py.
    memory: Any = None
    # The tensor for which this one stands, and what column-split layers read: see columns.py.
    origin: Any = None
    shared: Any = None
    # Instances hold these, so that a read passes through no mode.
    shape: Any = None
    dtype: Any = None
    device: Any = None

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    ndim = property(dim)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found = [each for each in specs.tensors_in([args, kwargs]) if type(each) is Split]
        if not torch.compiler.is_compiling():
            return found[0].grid.scope.call_from_outside(function, args, kwargs)
        for each in found:  # Dynamo is looking at an input
            each.become_ordinary()
        return function(*args, **kwargs)

    @property
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        with names.DisableTorchFunction(), torch.no_grad():
            return shard_of(self).detach()

    @property
    def _spec(self) -> Any:  # type: ignore[override]
        with names.DisableTorchFunction():
            meta = names.TensorMeta(self.shape, self.stride(), self.dtype)
        return names.DTensorSpec(self.grid.mesh, tuple(placements_of(self.dims)), meta)

    def to_local(self, **options: Any) -> Tensor:
        return as_dtensor(self).to_local(**options)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return as_dtensor(self).redistribute(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(as_dtensor(self))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_dtensor(self).detach().__reduce_ex__(protocol)

    def become_ordinary(self) -> None:
        """For Dynamo, which takes no other. The model's later tensors start out so."""
        if type(self) is not Split:
            return
        self.grid.meets_compiled_code = True
        with names.disable_current_modes():
            local, spec = self._local_tensor, self._spec
        self.__dict__ = {guards.NEEDS_NEW_TRACE: True}
        self.__class__ = DTensor  # type: ignore[assignment]
        self._local_tensor, self._spec = local, spec  # type: ignore[misc]


# enable() gives DTensor its own of these, which would pass the rules by.
for _name in (*scalars.METHODS, "data"):
    setattr(Split, _name, getattr(Tensor, _name))


# Takes a shard, a layout and a grid. Only what bypasses the rules reaches the result's own node.
wrap: Callable[[Tensor, Layout, Grid], Split] = native.wrap_shard


def shard_of(tensor: Split) -> Tensor:
    if tensor.memory is not None and tensor.memory.source is not None:
        tensor.memory.refresh()
    if tensor.is_linked or not torch.is_grad_enabled():
        return tensor.shard
    # An autograd function or `requires_grad_()` may have given the tensor a history since.
    with names.DisableTorchFunction():
        if not tensor.requires_grad:
            return tensor.shard
        shard = _Adopt.apply(tensor)
        if not tensor.is_leaf:  # whose node holds the tensor
            tensor.shard, tensor.is_linked, tensor.is_adopted = shard, True, True
    return shard


def note_write(tensor: Split) -> None:
    """Gives the tensor its shard's new history and version."""
    with names.DisableTorchFunction():
        if torch.is_grad_enabled() and tensor.shard.requires_grad:
            _Relink.apply(tensor, tensor.shard)
            tensor.is_linked, tensor.is_adopted = True, False
        elif not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
            if names.is_in_function():  # which may mark it as dirty
                tensor.is_linked = False


def as_dtensor(tensor: Split) -> DTensor:
    with names.DisableTorchFunction():
        shard, strides = shard_of(tensor), tensor.stride()
        return from_shard(shard, tensor.dims, tensor.shape, strides, tensor.grid)


def from_shard(
    shard: Tensor, dims: Dims, shape: Sequence[int], strides: Sequence[int], grid: Grid
) -> DTensor:
    """An ordinary DTensor."""
    result = DTensor.from_local(
        shard,
        grid.mesh,
        placements_of(dims),
        run_check=False,
        shape=torch.Size(shape),
        stride=tuple(strides),
    )
    if not torch.compiler.is_compiling() and result.grad_fn is not None:
        second_derivatives.keep_graph(result.grad_fn)
        # As in any op's result. Otherwise a compiled first block would take a graph of its own.
        result._local_tensor = result._local_tensor.detach()
    return result


def own_gradient(grad: Any, dims: Dims, grid: Grid) -> Any:
    if grad is None or (type(grad) is Split and grad.dims == dims):
        return grad if grad is None else shard_of(grad)
    if not isinstance(grad, DTensor):
        grad = DTensor.from_local(grad, grid.mesh, placements_of(grid.unsplit), run_check=False)
    return grad.redistribute(placements=placements_of(dims)).to_local()


class _Relink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Split, shard: Tensor) -> Split:
        ctx.place = tensor.dims, tensor.grid
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return None, own_gradient(grad, *ctx.place)


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Split) -> Tensor:
        ctx.place = Layout(tensor.dims, tensor.shape, None), tensor.grid
        return tensor.shard.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Split:
        return wrap(grad.contiguous(), *ctx.place)


def takes_any_gradient(node: Any) -> bool:
    return (
        node.name() == "SplitBackward (fused_gather)"
        or getattr(node, "_forward_cls", None) is _Relink
    )
