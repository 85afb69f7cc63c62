"""Adds up the gradient of a weight that meets each rank's own positions.

In eager mode a block's weights share one all-reduce. It starts when the block's backward pass ends,
and is awaited a block later. Only then do the weights and their hooks get the gradient.

FSDP2 or a trainer may average a weight's gradient over these ranks anyway. Nothing is sent for such
a weight: each rank multiplies its term by their number, so the average is the sum. A gradient that
is whole already needs no care, since that is its own average.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fused_gather._collectives.all_reduce import all_reduce, whole_of_terms
from fused_gather._dtensor import specs
from fused_gather._models.engine.grid import Grid
from fused_gather._torch import compiler, names

_AVERAGED, _TERM = "_fused_gather_is_averaged", "_fused_gather_term"
_MAY_WAIT = "_fused_gather_may_wait"
_block: contextvars.ContextVar["_Block | None"] = contextvars.ContextVar("block", default=None)
# Autograd's count of nodes when the latest block began.
_latest: contextvars.ContextVar[int | None] = contextvars.ContextVar("latest", default=None)


def set_averaged(weight: Tensor, is_on: bool) -> None:
    if is_on:
        setattr(weight, _AVERAGED, True)
    else:
        vars(weight).pop(_AVERAGED, None)


def allow_a_wait(weight: Tensor) -> None:
    """Nothing reads its gradient at its block's end, as FSDP2 would. A copy must ask again."""
    setattr(weight, _MAY_WAIT, id(weight))


def is_averaged(weight: Tensor) -> bool:
    return hasattr(weight, _AVERAGED)


def run_block(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    first = names.next_sequence_number()
    result = _run_in(module, forward, *args, **kwargs)
    if names.current_autograd_node() is None:
        _latest.set(first)
    with names.DisableTorchFunction():
        nodes: set[Any] = {each.grad_fn for each in specs.tensors_in([result])}
        for node in nodes:
            if hasattr(node, "run_function"):  # a reentrant checkpoint
                node.run_function = functools.partial(_run_in, module, node.run_function)
    return result


def in_this_block(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a checkpoint, which calls it in the backward pass."""
    block = _block.get()
    return function if block is None else functools.partial(_run_in, block.module, function)


def _run_in(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _block.set(_Block(module))
    try:
        return function(*args, **kwargs)
    finally:
        _block.reset(token)


def term_of(
    weight: Tensor, local: Callable[[Tensor], Tensor], grid: Grid, in_place: bool
) -> Tensor | None:
    """The weight's plain tensor, whose gradient is one term of the sum. None if the caller must
    see to that sum. `in_place` is for a gradient that nothing else holds."""
    if torch.compiler.is_compiling():
        return _Scale.apply(local(weight), grid.size(0)) if is_averaged(weight) else None
    found = in_block(weight, local, grid)
    is_alone = found is None and isinstance(weight, nn.Parameter)
    return _aliases([weight], local, grid, in_place)[0] if is_alone else found


def in_block(weight: Tensor, local: Callable[[Tensor], Tensor], grid: Grid) -> Tensor | None:
    """The same for a weight of the block that is running."""
    if torch.compiler.is_compiling() or (block := _block.get()) is None:
        return None
    if type(weight) is Tensor:
        term, version = vars(weight).get(_TERM, (None, None))
        return term if version == weight._version else None
    if block.aliases is None:
        weights = list({id(x): x for x in _weights_of(block.module, grid)}.values())
        block.aliases = dict(zip(map(id, weights), _aliases(weights, local, grid), strict=True))
    alias = block.aliases.get(id(weight))
    # The block may have given the weight other `.data` since.
    own = weight._local_tensor if isinstance(weight, DTensor) else weight
    return alias if alias is not None and alias.is_set_to(own) else None


def derive(weight: Tensor, function: Callable[[Tensor], Any], grid: Grid) -> Any:
    """For a function whose result stands for the weight, such as `1 + weight`. That result's
    gradient joins the block's sum too."""
    if (term := in_block(weight, lambda x: x, grid)) is None:
        return function(weight)
    if (derived := function(term)) is term:
        return weight
    if not (isinstance(derived, Tensor) and derived.requires_grad):
        return derived
    result = whole_of_terms(derived, grid.rank([0]) == 0)
    setattr(result, _TERM, (derived, result._version))
    return result


class _Block:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.aliases: dict[int, Tensor] | None = None


def _weights_of(block: nn.Module, grid: Grid) -> Iterator[Tensor]:
    """Not those of an inner unit of FSDP2, which wants them before the block's pass has ended."""
    modules = [block]
    for module in modules:
        modules += [x for x in module._modules.values() if x is not None and _joins(x)]
        for each in module._parameters.values():
            if isinstance(each, nn.Parameter) and each.requires_grad:
                is_split = isinstance(each, DTensor) and each.device_mesh == grid.weights
                if type(each) is nn.Parameter or is_split:
                    yield each


def _joins(module: nn.Module) -> bool:
    return not isinstance(module, FSDPModule) and not vars(module).get("sparse")


def _aliases(
    weights: list[Tensor], local: Callable[[Tensor], Tensor], grid: Grid, in_place: bool = False
) -> Any:
    if not weights:
        return ()
    pieces = [each if type(each) is nn.Parameter else local(each) for each in weights]
    bucket = _Bucket(weights, pieces, grid, in_place)
    token = _Wait.apply(bucket, *bucket.pieces)
    # Autograd runs its nodes from the last to the first.
    latest, may_wait = _latest.get(), all([vars(x).get(_MAY_WAIT) == id(x) for x in weights])
    if may_wait and latest is not None and names.current_autograd_node() is None:
        token.grad_fn._set_sequence_nr(latest)
    return _Start.apply(token, bucket)


class _Bucket:
    """The gradients pass from one node to the other here, where autograd cannot read them."""

    def __init__(
        self, weights: list[Tensor], pieces: list[Tensor], grid: Grid, in_place: bool
    ) -> None:
        self.weights, self.pieces, self.in_place = weights, pieces, in_place
        self.group_name, self.num_ranks = grid.groups[0], grid.sizes[0]
        self.are_averaged = all(map(is_averaged, weights))
        self.grads: list[Any] = []
        self.work: Any = None

    def start(self, grads: tuple[Any, ...]) -> None:
        terms = [x.to_dense() if x.is_sparse else x for x in grads if x is not None]
        if terms and self.are_averaged and names.is_plain_backward():
            is_own = self.in_place and not torch.is_grad_enabled()
            terms = (
                [terms[0].mul_(self.num_ranks)]
                if is_own
                else list(names.foreach_mul(terms, self.num_ranks))
            )
        elif torch.is_grad_enabled():  # for a second derivative
            terms = [all_reduce(each, self.group_name) for each in terms]
        elif terms:
            flat = names.flatten(terms)
            flat = flat if len(terms) > 1 or self.in_place else flat.clone()  # one is not copied
            group = names.resolve_process_group(self.group_name)
            self.work = dist.all_reduce(flat, group=group, async_op=True)
            terms = list(names.unflatten(flat, terms))
        self.grads = [None if each is None else terms.pop(0) for each in grads]

    def wait(self) -> list[Any]:
        grads, work, self.grads, self.work = self.grads, self.work, [], None
        if work is not None:
            work.wait()
        for weight, grad in zip(self.weights, grads, strict=True):
            if grad is None and (hooks := weight._backward_hooks):
                hooks.update({key: _unless_unused(hook) for key, hook in hooks.items()})
        return grads


def _unless_unused(hook: Any) -> Any:
    """Autograd calls a hook with None if its weight is in the graph, but was never used."""
    is_done = getattr(hook, "func", None) is _call_if_given
    return hook if is_done else functools.partial(_call_if_given, hook)


def _call_if_given(hook: Any, grad: Tensor | None) -> Any:
    return None if grad is None else hook(grad)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bucket: _Bucket, *pieces: Tensor) -> Tensor:
        ctx.bucket = bucket
        ctx.set_materialize_grads(False)
        return pieces[0].detach()  # a selective checkpoint counts most other ops

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Any, ...]:
        return None, *ctx.bucket.wait()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, bucket: _Bucket) -> tuple[Tensor, ...]:
        ctx.bucket = bucket
        ctx.set_materialize_grads(False)
        return tuple([each.detach() for each in bucket.pieces])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None]:
        ctx.bucket.start(grads)
        return None, None


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return piece.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def hide_from_dynamo() -> None:
    compiler.only_inline(run_block, _run_in)
