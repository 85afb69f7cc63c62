"""What runs around the `forward` of a split model's modules."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fused_gather import _patches, _switch
from fused_gather._dtensor.keep_sharded.replicating import name_of_forward
from fused_gather._models import logits, saving, tally
from fused_gather._models.adapters import peft
from fused_gather._models.adapters.transformers import kinds
from fused_gather._models.agreement import Agreement
from fused_gather._models.engine import choice, columns, inputs, masks, outputs, shards, sums
from fused_gather._models.engine.grid import Grid, is_long, replaced
from fused_gather._models.engine.split import Split
from fused_gather._models.rules import layers
from fused_gather._models.scope import ModelScope
from fused_gather._torch import compiler, names

# Called as role(grid, module, forward, *args, **kwargs), in the scope.
Role = Callable[..., Any]


@dataclasses.dataclass
class Entry:
    """The outermost call enters the scope, and hands back whole tensors."""

    scope: ModelScope
    # The first is the innermost.
    roles: tuple[Role, ...]
    agreement: Agreement
    # Whether the module is right without this entry, and so once it has been pickled.
    can_be_left_out: bool
    # Whether an outermost call of it has counted the arithmetic that stays whole.
    is_counted: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle takes our `forward` for the class's own, so what it loads is an unsplit model."""
        if not self.can_be_left_out:
            raise TypeError(
                f"this split {type(self.agreement.model).__name__} cannot be pickled, since it "
                "would not run once loaded; call save_pretrained on all ranks, or save its "
                "state_dict() with torch.distributed.checkpoint"
            )
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "Entry":
        return dataclasses.replace(self, agreement=copy.deepcopy(self.agreement, memo))

    def forward(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        grid = self.scope.grid
        for role in self.roles:
            forward = functools.partial(role, grid, module, forward)
        if "skip_logits" in kwargs and kwargs.pop("skip_logits"):
            forward = functools.partial(_without_logits, module, forward)
        if torch.compiler.is_dynamo_compiling() and _will_break_again(type(module).__name__):
            names.graph_break()  # which it would reach only after tracing much of this module
        if self.scope.is_entered():
            return forward(*args, **kwargs)
        if not _switch.is_enabled():
            raise RuntimeError(
                f"this {type(module).__name__} is split over ranks, but fused_gather is disabled; "
                "call fused_gather.enable() before you run it"
            )
        _apply_patches()  # in eager mode too, since a block may be compiled
        if not torch.compiler.is_compiling() and names.dynamo_callback() is not None:
            # From the start, or a checkpoint would compute again in another way than it did.
            grid.meets_compiled_code = True
        self.agreement.before_call(module, args, kwargs)
        if torch.compiler.is_compiling():
            result = self.scope.run(forward, *args, **kwargs)
        else:
            self.scope.of_this_call.clear()
            scope = self.scope if self.is_counted else self.scope.with_a_tally()
            with saving.of_the_caller():
                result = scope.run(forward, *args, **kwargs)
            if not self.is_counted:
                self.is_counted = True
                scope.report(module)
        has_loss = module.training and kwargs.get("labels") is not None
        return outputs.made_whole(result, _logits_of(result) if has_loss else None, grid)


@torch.compiler.assume_constant_result
def _apply_patches() -> None:
    _patches.apply_for("split_model")


@torch.compiler.assume_constant_result
def _will_break_again(class_name: str) -> bool:
    return compiler.will_break_again(name_of_forward(class_name), Entry.forward)


def _without_logits(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None:
        raise ValueError(
            f"skip_logits=True leaves this {type(module).__name__} only its loss, but it got no "
            "labels; pass labels=, or leave skip_logits out"
        )
    with logits.deferring(module):
        result = forward(*args, **kwargs)
    if _logits_of(result) is None:
        return result
    if isinstance(result, tuple):
        return result[0], None, *result[2:]
    if dataclasses.is_dataclass(result):  # in place, so that it keeps any further attributes
        if isinstance(result, collections.OrderedDict):  # transformers' have no key for a None
            collections.OrderedDict.__delitem__(result, "logits")
        object.__setattr__(result, "logits", None)
        return result
    return {**result, "logits": None}


def _logits_of(result: Any) -> Any:
    if isinstance(result, tuple):
        return result[1] if len(result) > 1 and getattr(result[0], "ndim", None) == 0 else None
    return result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)


def split_sequence(
    keywords: tuple[str, ...],
    takes_rows: bool,
    grid: Grid,
    block: Any,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A block under `context_parallel`. One of convolutions leaves the split to their rule."""

    def split(state: Tensor) -> Tensor:
        have = shards.dims_of(state, grid)
        if state.dim() != 3 or have[0] in (0, 1) or not takes_rows:
            return state
        if (dim := choice.of_rows(state.shape, 2)) is None:
            return state
        dims = replaced(have, 0, dim)
        piece = shards.take(state, dims, grid)
        if not (piece.requires_grad or torch.compiler.is_compiling()):
            piece = piece.clone()  # so that the whole can be freed
        return shards.join(piece, dims, shards.lengths_of(state, dims), grid)

    tables = kwargs.get(kinds.ROTATIONS)
    if type(tables) is tuple and not grid.uses_dtensor():
        with names.DisableTorchFunction():
            kwargs[kinds.ROTATIONS] = tuple([_own_rows(each, grid) for each in tables])
    forward = functools.partial(sums.run_block, block, forward)
    return inputs.run_on_copies(split, keywords, forward, args, kwargs)


def _own_rows(table: Any, grid: Grid) -> Any:
    """Of a long table of rotations, whose whole each block's checkpoint would keep."""
    is_long_table = type(table) is Tensor and table.dim() == 3 and is_long(table.size(1))
    if not is_long_table or table.requires_grad or table.is_inference():
        return table
    known, dims = grid.scope.shards_of_tables, replaced(grid.unsplit, 0, 1)
    if known.get(table, (None,))[0] != table._version:
        piece = shards.take(table, dims, grid).clone()
        known[table] = table._version, shards.join(piece, dims, [table.size(1)] * len(dims), grid)
    return known[table][1]


def splits_sequence(role: Role) -> bool:
    return getattr(role, "func", None) is split_sequence


def gather_for_columns(
    whole: tuple[str, ...],
    odd: tuple[str, ...],
    grid: Grid,
    module: Any,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A module with several column-split layers, which thus share one gather. The results of those
    named in `whole` are needed whole, and share another. `odd` adds those whose heads are cut,
    and fused ones."""
    if odd:
        forward = functools.partial(_run_with_products, grid, module, whole, odd, forward)
    return inputs.run_on_copies(lambda x: columns.gathered(x, grid), (), forward, args, kwargs)


def _keeps_odd_heads_split(state: Tensor, grid: Grid) -> bool:
    """That takes more collectives than a gather, and far fewer bytes. It also splits a cache."""
    if grid.sequence is not None or (grid.uses_dtensor() and not grid.cuts_heads):
        return False
    return is_long(state.size(-2)) if torch.is_grad_enabled() else bool(state.size(-2) != 1)


def _run_with_products(
    grid: Grid, module: Any, whole: Any, odd: Any, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    state = args[0] if args else kwargs.get("hidden_states", kwargs.get("x"))
    if isinstance(state, Tensor) and state.dim() >= 2:
        together = whole if _keeps_odd_heads_split(state, grid) else odd
        found = [peft.base_layer(getattr(module, name)) for name in together]
        if found := [each for each in found if _is_ready(each, state, grid)]:
            results = inputs.unseen(layers.multiply_together, grid, state, found)
            with _Products(state, found, results):
                return forward(*args, **kwargs)
    return forward(*args, **kwargs)


def _is_ready(layer: Any, state: Tensor, grid: Grid) -> bool:
    """FSDP2 may have yet to gather its weight, and a hook may change it."""
    weight = layer.weight
    if len(layer._forward_pre_hooks) > 0 or getattr(weight, "device_mesh", None) != grid.weights:
        return False
    is_ours = shards.dims_of(weight, grid)[-1] == 0
    return is_ours and weight.size(1) == state.size(-1) and weight.dtype == state.dtype


class _Products(TorchFunctionMode):
    """Hands each product to the first call that asks for just that one, in the same settings."""

    def __init__(self, input: Tensor, found: list[Any], results: list[Tensor]) -> None:
        super().__init__()
        self.input, self.settings = input, _settings_of(input)
        self.products = [(x.weight, x.bias, each) for x, each in zip(found, results, strict=True)]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) == 3 and args[0] is self.input:
            for index, (weight, bias, result) in enumerate(self.products):
                if args[1] is weight and args[2] is bias and _settings_of(args[0]) == self.settings:
                    self.products = self.products[:index] + self.products[index + 1 :]
                    return result
        return function(*args, **(kwargs or {}))


def _settings_of(input: Tensor) -> tuple[Any, ...]:
    """A checkpoint would not find the product when it computes again."""
    checkpoint = None if torch.compiler.is_compiling() else names.saved_tensors_hooks(True)
    is_autocast = torch.is_autocast_enabled(input.device.type)
    return (
        inputs.version_of(input),
        torch.is_grad_enabled(),
        is_autocast,
        checkpoint and checkpoint[0],
    )


def gather_for_router(grid: Grid, _: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The parent of a layer of experts under `tensor_parallel`, where any token may go anywhere."""

    def gather(state: Tensor) -> Tensor:
        have = shards.dims_of(state, grid)
        if have[-1] is None:
            return state
        dims = replaced(have, grid.axes[-1], None)
        piece = shards.with_version(shards.take(state, dims, grid))
        return shards.join(piece, dims, shards.lengths_of(state, dims), grid)

    return inputs.run_on_copies(gather, (), forward, args, kwargs)


def hide_from_dynamo() -> None:
    """Between two graphs it would compile each of these as a function of its own."""
    inputs.hide_from_dynamo()
    sums.hide_from_dynamo()
    logits.hide_from_dynamo()
    compiler.never_compile(saving.of_the_caller, saving.enter)
    torch.compiler.allow_in_graph(masks.described)
    compiler.never_compile(masks.Described.__torch_dispatch__.__func__)  # type: ignore[attr-defined]
    compiler.never_compile(Split.__torch_function__, Agreement.before_call, outputs.made_whole)
    compiler.never_compile(_Products.__torch_function__, _Products.__init__, _is_ready)
    compiler.never_compile(_keeps_odd_heads_split, _own_rows)
    compiler.never_compile(ModelScope.with_a_tally, tally.Tally.call, tally.Tally.report)
    compiler.never_compile(ModelScope.__torch_function__, ModelScope.is_entered)
    compiler.only_inline(Entry.forward, ModelScope.run, _run_with_products, _without_logits)
    compiler.only_inline(split_sequence, gather_for_columns, gather_for_router)
