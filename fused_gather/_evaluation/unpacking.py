"""Reads what packing.py wrote. Each tensor and array gets memory of its own."""

import itertools
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_gather._evaluation import containers, naming
from fused_gather._evaluation.leaves import DTYPES
from fused_gather._evaluation.peers import LENGTH_BYTES


def unpack(host: Tensor, gpu: Tensor | None, known: naming.Known) -> list[Any]:
    return _Reader(host, gpu, known).read() if host.numel() else []


class _Reader:
    """It has a method for each kind of column."""

    def __init__(self, host: Tensor, gpu: Tensor | None, known: naming.Known) -> None:
        self._parts: Any = host, gpu
        self._bytes = host.numpy().data
        self._known = known

    def read(self) -> list[Any]:
        length = int.from_bytes(self._bytes[-LENGTH_BYTES:], "little")
        return self._column(json.loads(bytes(self._bytes[-LENGTH_BYTES - length : -LENGTH_BYTES])))

    def _column(self, column: list[Any]) -> list[Any]:
        return getattr(self, column[0])(*column[1:])

    def _block(self, block: list[Any]) -> np.ndarray:
        offset, dtype, shape = block
        return np.ndarray(shape, dtype, self._bytes, offset)

    def mixed(self, count: int, tags: list[Any], columns: list[Any]) -> list[Any]:
        remaining = list(map(iter, map(self._column, columns)))
        return list(map(next, map(remaining.__getitem__, self._block(tags).tolist())))

    def none(self, count: int) -> list[Any]:
        return [None] * count

    def text(self, count: int, is_numpy: bool, data: list[Any], lengths: Any) -> list[Any]:
        text = str(self._block(data).data, "utf-8", "surrogatepass")
        if lengths is None:
            values = text.split("\0")
        else:
            ends = np.cumsum(self._block(lengths) + 1).tolist()
            values = [text[start : end - 1] for start, end in itertools.pairwise([0, *ends])]
        return list(map(np.str_, values)) if is_numpy else values

    def numbers(self, count: int, block: list[Any]) -> list[Any]:
        return self._block(block).tolist()

    def scalars(self, count: int, block: list[Any]) -> list[Any]:
        return list(self._block(block))

    def arrays(self, count: int, block: list[Any]) -> list[Any]:
        stacked = self._block(block)
        return [stacked[index, ...].copy() for index in range(count)]

    def tensors(self, count: int, is_cuda: bool, offset: int, dtype: str, shape: Any) -> list[Any]:
        nbytes = count * math.prod(shape) * DTYPES[dtype].itemsize
        stacked = self._parts[is_cuda][offset : offset + nbytes].view(DTYPES[dtype])
        return torch.ops.aten.unbind_copy.int(stacked.view(count, *shape))

    def sequences(self, count: int, is_tuple: bool, lengths: Any, column: Any) -> list[Any]:
        items, ends = self._column(column), np.cumsum(self._block(lengths)).tolist()
        values = [items[start:end] for start, end in itertools.pairwise([0, *ends])]
        return list(map(tuple, values)) if is_tuple else values

    def containers(self, count: int, kind: Any, context: Any, columns: list[Any]) -> list[Any]:
        kind, context = naming.decode_kind(kind, self._known), naming.decode(context, self._known)
        rows = zip(*map(self._column, columns), strict=True) if columns else [()] * count
        if kind is dict:
            return list(map(dict, map(zip, itertools.repeat(context), rows)))
        return [containers.build(kind, context, row) for row in rows]
