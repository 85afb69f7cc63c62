"""A list of Python values as bytes, without pickle. unpacking.py reads them.

Values are sorted into columns of like ones, such as all the floats under one key, and each column
is one block of bytes. So the work for a value is mostly done in C. A column is described as
`[kind, count, ...]`, and a block as `[offset, numpy's dtype, shape]`.

    host part    blocks | the columns' JSON | its length
    GPU part     blocks of CUDA tensors
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._evaluation import containers, leaves, naming
from fused_gather._evaluation.leaves import Refusal
from fused_gather._evaluation.peers import CPU, LENGTH_BYTES, as_bytes, to_json

# Parts are multiples of this, so a block is aligned wherever its part lies in a message.
_ALIGNMENT_BYTES = 16
_ZEROS = torch.zeros(_ALIGNMENT_BYTES, dtype=torch.uint8, device=CPU)
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_ALWAYS_ALIKE = {*_NUMBERS, str, type(None), list, tuple}
# From an index in a column to that value's name, for an error.
Namer = Callable[[int], str]


class Part:
    def __init__(self) -> None:
        self.pieces: list[Tensor] = []
        self.nbytes = 0

    def add(self, tensors: Sequence[Tensor]) -> int:
        """Takes tensors of one size, and returns their offset."""
        self.align(tensors[0].itemsize)
        offset = self.nbytes
        self.pieces += tensors
        self.nbytes += len(tensors) * tensors[0].nbytes
        return offset

    def align(self, multiple: int = _ALIGNMENT_BYTES) -> None:
        if missing := -self.nbytes % multiple:
            self.pieces.append(_ZEROS[:missing])
            self.nbytes += missing


class Packer:
    def __init__(self, use_gpu: Callable[[torch.device], None]) -> None:
        self.host, self.gpu = Part(), Part()
        self.known: naming.Known = {}
        # Whether all values are numbers or strings, which their own rank need not unpack.
        self.is_immutable = False
        self._use_gpu = use_gpu

    def pack(self, values: Sequence[Any], name_of: Namer) -> None:
        """Fills the parts. With no values they stay empty."""
        if values:
            column = self._column(values, name_of, 0)
            self.is_immutable = column[0] in ("numbers", "text")
            text = as_bytes(to_json(column))
            text += b" " * (-(self.host.nbytes + len(text) + LENGTH_BYTES) % _ALIGNMENT_BYTES)
            footer = bytearray(text + len(text).to_bytes(LENGTH_BYTES, "little"))
            self.host.add([torch.frombuffer(footer, dtype=torch.uint8)])
            self.gpu.align()

    def _column(self, values: Sequence[Any], name_of: Namer, depth: int) -> list[Any]:
        kinds = set(map(type, values))
        if len(kinds) == 1 and kinds <= _ALWAYS_ALIKE:
            return self._alike(values, name_of, depth)
        groups = defaultdict(list)
        for index, likeness in enumerate(map(_likeness, values)):
            groups[likeness].append(index)
        if len(groups) == 1:
            return self._alike(values, name_of, depth)
        tags, columns = np.empty(len(values), np.min_scalar_type(len(groups))), []
        for tag, indices in enumerate(groups.values()):
            tags[indices] = tag
            name_in_group = functools.partial(_name_among, name_of, indices)
            columns.append(self._alike([values[i] for i in indices], name_in_group, depth))
        return ["mixed", len(values), self._block(tags), columns]

    def _alike(self, values: Sequence[Any], name_of: Namer, depth: int) -> list[Any]:
        first, count = values[0], len(values)
        kind = type(first)
        try:
            if first is None:
                return ["none", count]
            if kind in (str, np.str_):
                return ["text", count, kind is np.str_, *self._text(values)]
            if kind in _NUMBERS:
                return ["numbers", count, self._numbers(values, name_of)]
            if isinstance(first, Tensor):
                return ["tensors", count, *self._tensors(values, name_of)]
            if isinstance(first, np.ndarray | np.generic):
                leaves.check_array(first)
                block = self._block(np.array(values, first.dtype))
                return ["arrays" if isinstance(first, np.ndarray) else "scalars", count, block]
            if (parts := containers.split(first)) is None:
                raise leaves.unknown(first)
            containers.check(parts, depth)
        except Refusal as refusal:
            raise refusal.of(name_of(0)) from None
        if kind in (list, tuple):
            return ["sequences", count, kind is tuple, *self._sequences(values, name_of, depth)]

        node = naming.encode(parts.kind, self.known), naming.encode(parts.context, self.known)
        rows = map(dict.values if kind is dict else _children, values)
        flat, width, columns = list(itertools.chain.from_iterable(rows)), len(parts.children), []
        for index, (step, _) in enumerate(naming.steps_of(*node, width)):
            name_of_child = functools.partial(_name_of_child, name_of, step)
            columns.append(self._column(flat[index::width], name_of_child, depth + 1))
        return ["containers", count, *node, columns]

    def _sequences(self, values: Sequence[Any], name_of: Namer, depth: int) -> list[Any]:
        def name_of_item(index: int) -> str:
            starts = [0, *itertools.accumulate(lengths)]
            outer = bisect.bisect(starts, index) - 1
            return f"{name_of(outer)}[{index - starts[outer]}]"

        # A list that holds itself twice would double the column at each level.
        if len(distinct := dict(zip(map(id, values), itertools.count()))) < len(values):
            for index in distinct.values():
                _check_depth(values[index], depth, functools.partial(name_of, index))
        lengths = list(map(len, values))
        items = list(itertools.chain.from_iterable(values))
        column = self._column(items, name_of_item, depth + 1) if items else ["none", 0]
        return [self._block(np.array(lengths, np.int64)), column]

    def _text(self, values: Sequence[str]) -> list[Any]:
        """NUL separates the strings, and their lengths travel only if they hold one too."""
        data = np.frombuffer(bytearray("\0".join(values), "utf-8", "surrogatepass"), np.uint8)
        if len(data) - np.count_nonzero(data) == len(values) - 1:
            return [self._block(data), None]
        return [self._block(data), self._block(np.array(list(map(len, values)), np.int64))]

    def _numbers(self, values: Sequence[Any], name_of: Namer) -> list[Any]:
        try:
            return self._block(np.fromiter(values, _NUMBERS[type(values[0])], len(values)))
        except OverflowError:
            index = next(i for i, value in enumerate(values) if not -(2**63) <= value < 2**63)
            raise ValueError(
                f"{name_of(index)} is an integer of {values[index].bit_length()} bits, which does "
                "not fit into int64; pass it as a string or a float"
            ) from None

    def _tensors(self, values: Sequence[Tensor], name_of: Namer) -> list[Any]:
        tensors: list[Tensor] = []
        if is_cuda := values[0].is_cuda:
            self._use_gpu(values[0].device)
        may_be_dual = leaves.in_dual_level()
        try:
            for value in values:
                if may_be_dual and forward_ad.unpack_dual(value).tangent is not None:
                    raise Refusal(ValueError, "has a tangent; detach() it, or use gather_batch")
                tensors.append(leaves.readable(value))
        except Refusal as refusal:
            raise refusal.of(name_of(len(tensors))) from None
        with torch.no_grad():
            # On a GPU, one stack in place of a kernel for each.
            offset = self.gpu.add([torch.stack(tensors)]) if is_cuda else self.host.add(tensors)
        return [is_cuda, offset, str(tensors[0].dtype), tensors[0].shape]

    def _block(self, array: np.ndarray) -> list[Any]:
        offset = self.host.add([torch.from_numpy(array.ravel().view(np.uint8))])
        return [offset, array.dtype.str, array.shape]


def _likeness(value: Any) -> Any:
    """Equal for values that can share a column."""
    kind = type(value)
    if kind is dict:
        return kind, *value
    if kind in _ALWAYS_ALIKE:
        return kind
    if isinstance(value, Tensor):
        return value.dtype, value.is_nested or value.shape, value.device
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape
    parts = containers.split(value)
    return kind, parts and (repr(parts.context), len(parts.children))


def _children(value: Any) -> Sequence[Any]:
    parts = containers.split(value)
    return parts.children if parts else ()


def _check_depth(value: Any, depth: int, name: Callable[[], str]) -> None:
    if parts := containers.split(value):
        if depth == containers.MAX_DEPTH:
            raise containers.too_deep().of(name())
        for child in parts.children:
            _check_depth(child, depth + 1, name)


def _name_among(name_of: Namer, indices: list[int], index: int) -> str:
    return name_of(indices[index])


def _name_of_child(name_of: Namer, step: str, index: int) -> str:
    return name_of(index) + step
