"""A function with no rule gets whole tensors. What it writes to them goes back to the shards."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.specs import map_tensors
from fused_gather._models.engine import aliases, inputs, layouts, shards, split
from fused_gather._models.engine.grid import Grid
from fused_gather._models.engine.split import Split
from fused_gather._models.rules import pointwise
from fused_gather._torch import names


def run(grid: Grid, function: Any, args: Any, kwargs: Any) -> Any:
    found = specs.dtensors_in(args, kwargs)
    if any([shards.is_split(each) for each in found]):
        shards.log_gather(function)
    if found and not torch.compiler.is_compiling():
        return _run_and_write_back(grid, function, args, kwargs)
    lent: list[tuple[Tensor, Tensor, Any]] = []

    def convert(tensor: Tensor) -> Tensor:
        whole = _whole(tensor, grid)
        if shards.is_split(tensor):
            lent.append((tensor, whole, inputs.version_of(whole)))
        return whole

    result = call_with(convert, function, args, kwargs)
    for tensor, whole, version in lent:
        if inputs.version_of(whole) != version:
            pointwise.write_otherwise(grid, Tensor.copy_, tensor, whole)
            result = tensor if result is whole else result
    return result


def call_with(convert: Any, function: Any, args: Any, kwargs: Any) -> Any:
    options = {key: map_tensors(convert, value) for key, value in kwargs.items()}
    return function(*map_tensors(convert, args), **options)


def _whole(tensor: Tensor, grid: Grid) -> Tensor:
    whole = shards.whole(tensor, grid)
    is_permuted = shards.is_split(tensor) and not tensor.is_contiguous()
    return shards.laid_out(whole, tensor.stride()) if is_permuted else whole


def _version_of(whole: Tensor) -> int:
    return 0 if whole.is_inference() else whole._version


def _run_and_write_back(grid: Grid, function: Any, args: Any, kwargs: Any) -> Any:
    # By the operand's id: the operand, its whole as a `Split`, that as a plain tensor, its version.
    lent: dict[int, tuple[Any, Any, Tensor, int]] = {}

    def convert(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return shards.whole(tensor, grid)
        if id(tensor) not in lent:
            copy = None
            if type(tensor) is Split:
                is_split = shards.is_split(tensor)
                copy = shards.copy_of(tensor, grid.unsplit, grid) if is_split else tensor
                whole = split.shard_of(copy)
            else:
                whole = _whole(tensor, grid)
                whole = shards.with_version(whole) if shards.is_split(tensor) else whole
            lent[id(tensor)] = tensor, copy, whole, _version_of(whole)
        return lent[id(tensor)][2]

    result = call_with(convert, function, args, kwargs)
    written = [x for x in lent.values() if _version_of(x[2]) != x[3]]
    _check_writes(function, written)
    for tensor, copy, whole, _ in written:
        if copy is not None:
            aliases.note_write(copy)
        elif shards.is_split(tensor):
            shards.by_dtensor(grid, Tensor.copy_, (tensor, whole), {})

    def hand_back(value: Tensor) -> Tensor:
        for tensor, copy, whole, _ in lent.values():
            if value is whole:
                return tensor
            if copy is not None and value.layout == torch.strided and names.is_alias(value, whole):
                view = split.wrap(value, layouts.of_plain(value, grid.unsplit), grid)
                return aliases.note_view(copy, view)
        return value

    return map_tensors(hand_back, result)


def _check_writes(function: Any, written: list[Any]) -> None:
    name = getattr(function, "__name__", function)
    for tensor, _, whole, _ in written:
        if whole.shape != tensor.shape:
            raise NotImplementedError(
                f"{name} resizes a split tensor from {list(tensor.shape)} to {list(whole.shape)}; "
                "use an op that returns a new tensor"
            )
    copies = [copy for _, copy, _, _ in written if copy is not None]
    if len({id(aliases.root_of(x)) for x in copies}) < len({id(x.memory) for x in copies}):
        raise NotImplementedError(
            f"{name} writes to two views of one split tensor; write to each in a call of its own"
        )
