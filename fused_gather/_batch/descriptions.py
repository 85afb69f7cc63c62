"""What a rank tells its peers of its batch. A mistake travels too, so that all ranks raise it."""

import json
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._batch.structure import Structure, leaf_paths
from fused_gather._ops import ops

# Enough for about 50 leaves.
_FIRST_BYTES = 4096
_LENGTH_BYTES = 8
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Description(NamedTuple):
    # None for a rank with no batch.
    structure: str | None
    # For each leaf None, or its dtype, shape, is_cuda and requires_grad.
    leaves: list[Any]
    # As Python prints it, so that NaN equals itself.
    pad_value: str
    dst: int | None
    # The name of an exception's type, and its message.
    error: list[str] | None = None


def describe(
    structure: Structure, leaves: list[Any], pad_value: Any, dst: Any, num_ranks: int
) -> Description:
    if error := _mistake(structure, leaves, pad_value, dst, num_ranks):
        return Description(None, [], "", None, [type(error).__name__, str(error)])
    has_grad = dst is None and torch.is_grad_enabled()
    described = [
        None if x is None else (str(x.dtype), x.shape, x.is_cuda, has_grad and x.requires_grad)
        for x in leaves
    ]
    text = None if structure.spec.is_leaf() and leaves[0] is None else structure.text
    return Description(text, described, str(pad_value), None if dst is None else int(dst))


def _mistake(
    structure: Structure, leaves: list[Any], pad_value: Any, dst: Any, num_ranks: int
) -> Exception | None:
    if pad_value is not None and type(pad_value) not in (bool, int, float):
        return TypeError(f"pad_value is {pad_value!r}; pass a Python int or float, or None")
    if dst is not None and not (isinstance(dst, numbers.Integral) and 0 <= int(dst) < num_ranks):
        return ValueError(f"dst is {dst!r}; pass a rank within the group, 0 to {num_ranks - 1}")
    for index, leaf in enumerate(leaves):
        if leaf is not None and (problem := _problem_with(leaf)):
            kind, message = problem
            return kind(f"{leaf_paths(structure.text)[index]} is {message}")
    return None


def _problem_with(leaf: Any) -> tuple[type[Exception], str] | None:
    if type(leaf) is not Tensor:
        if isinstance(leaf, DTensor):
            return TypeError, "a DTensor; pass its to_local()"
        if not isinstance(leaf, Tensor):
            return TypeError, (
                f"a {type(leaf).__name__}, not a tensor; convert a number or an array with "
                "torch.as_tensor() and a mapping with dict(), and leave anything else out"
            )
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
        return ValueError, "not dense; use to_dense(), to_padded_tensor() or dequantize()"
    if not (leaf.is_cpu or leaf.is_cuda):
        return ValueError, f"on {leaf.device}; move it to the CPU or a CUDA device"
    return None


def exchange(mine: Description, name: str, num_ranks: int, device: Any) -> list[Description]:
    """One gather, and a second for what did not fit into the first."""

    def gather(data: bytes, sizes: list[int], size: int) -> bytes:
        sent = torch.frombuffer(bytearray(data or b" "), dtype=torch.uint8)
        sent = (sent if data else sent[:0]).to(device)
        received = ops._all_gather.default(sent, 0, size, sizes, "sum", False, name)
        return received.cpu().numpy().tobytes()

    text = _encode(mine).encode()
    whole = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    heads = gather(whole[:_FIRST_BYTES].ljust(_FIRST_BYTES), [], num_ranks * _FIRST_BYTES)
    texts, missing = [], []
    for start in range(0, len(heads), _FIRST_BYTES):
        body = start + _LENGTH_BYTES
        length = int.from_bytes(heads[start:body], "little")
        texts.append(heads[body : min(body + length, start + _FIRST_BYTES)])
        missing.append(length - len(texts[-1]))
    if any(missing):
        tails, start = gather(whole[_FIRST_BYTES:], missing, sum(missing)), 0
        for rank, length in enumerate(missing):
            texts[rank] += tails[start : start + length]
            start += length
    return [Description(*fields) for fields in json.loads(b"[" + b",".join(texts) + b"]")]
