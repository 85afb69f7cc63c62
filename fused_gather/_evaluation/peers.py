"""A call's two steps: the ranks exchange descriptions, and then one message each."""

import itertools
import json
import numbers
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import names

# Enough for about 50 leaves.
_FIRST_BYTES = 4096
LENGTH_BYTES = 8
T = TypeVar("T")
CPU = torch.device("cpu")
# Not escaped to ASCII: decoding would then merge two surrogates in a key into one character.
to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
_last_gpus: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()


class Peers:
    def __init__(self, group: _groups.Group, dst: Any) -> None:
        self.name = _groups.name_of(group)
        self.rank, self.num_ranks = native.member_of(self.name)
        self.needs_gpu = native.serves_only_gpus(self.name)
        self.dst = dst
        self._gpu: torch.device | None = None

    def use_gpu(self, device: torch.device) -> None:
        """Tells of a leaf's GPU. The first one serves the call."""
        if self._gpu is None:
            self._gpu = _last_gpus[names.resolve_process_group(self.name)] = device

    @property
    def gpu(self) -> torch.device:
        """NCCL has a communicator for each device, so a rank with no CUDA leaf must stay on the
        device that it has used with this group. That need not be the current one."""
        if self._gpu is not None:
            return self._gpu
        group = names.resolve_process_group(self.name)
        return group.bound_device_id or _last_gpus.get(group) or torch.device("cuda")

    def receives(self, rank: int) -> bool:
        return self.dst is None or self.dst == rank

    def agree(self, read: Callable[[], tuple[str, Any, T]]) -> tuple[list[Any], T]:
        """Every rank's description, and what this one keeps. `read` gives the call, which all must
        share, and then those two. What it raises travels too, so that all ranks raise it."""
        try:
            call, description, kept = read()
            mine = to_json([None, f"{call}, dst={self._checked_dst()}", description])
        except Exception as error:
            is_ours = type(error) in (TypeError, ValueError)
            message = str(error) if is_ours else f"reading the input raised {error!r}"
            mine = to_json([[isinstance(error, TypeError), message], None, None])
        errors, calls, descriptions = zip(*self._exchange(as_bytes(mine)), strict=True)
        for rank, failure in enumerate(errors):
            if failure:
                raise (TypeError if failure[0] else ValueError)(f"on rank {rank}, {failure[1]}")
        if len(set(calls)) > 1:
            raise report("the ranks' calls differ", calls, "Pass the same on all ranks.")
        return list(descriptions), kept

    def deliver(self, message: Tensor, sizes: list[int]) -> Tensor:
        """All ranks' messages, end to end, on the ranks that receive."""
        if self.dst is None:
            return self._gather(message, sizes, sum(sizes))
        sent = [sizes[self.rank] if peer == self.dst else 0 for peer in range(self.num_ranks)]
        received = sizes if self.rank == self.dst else [0] * self.num_ranks
        size = sum(received)
        return ops._all_to_all.default(message, 0, size, 0, size, sent, received, False, self.name)

    def _checked_dst(self) -> int | None:
        dst, last = self.dst, self.num_ranks - 1
        if dst is not None and not (isinstance(dst, numbers.Integral) and 0 <= int(dst) <= last):
            raise ValueError(f"dst is {dst!r}; pass a rank within the group, 0 to {last}")
        return None if dst is None else int(dst)

    def _gather(self, data: Tensor, sizes: list[int], size: int) -> Tensor:
        return ops._all_gather.default(data, 0, size, sizes, "sum", False, self.name)

    def _exchange(self, text: bytes) -> list[Any]:
        """One gather, and a second for what did not fit into the first."""

        def gather(data: bytes, sizes: list[int], size: int) -> bytes:
            sent = torch.frombuffer(bytearray(data or b" "), dtype=torch.uint8)
            sent = (sent if data else sent[:0]).to(self.gpu if self.needs_gpu else CPU)
            return self._gather(sent, sizes, size).cpu().numpy().tobytes()

        whole = len(text).to_bytes(LENGTH_BYTES, "little") + text
        heads = gather(whole[:_FIRST_BYTES].ljust(_FIRST_BYTES), [], self.num_ranks * _FIRST_BYTES)
        texts, missing = [], []
        for start in range(0, len(heads), _FIRST_BYTES):
            body = start + LENGTH_BYTES
            length = int.from_bytes(heads[start:body], "little")
            texts.append(heads[body : min(body + length, start + _FIRST_BYTES)])
            missing.append(length - len(texts[-1]))
        if any(missing):
            tails, start = gather(whole[_FIRST_BYTES:], missing, sum(missing)), 0
            for rank, length in enumerate(missing):
                texts[rank] += tails[start : start + length]
                start += length
        return json.loads(b"[" + b",".join(texts) + b"]")


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def report(what: str, by_rank: Iterable[str | None], remedy: str) -> ValueError:
    lines = []
    for shown, run in itertools.groupby(enumerate(by_rank), lambda item: item[1]):
        first, *others = (rank for rank, _ in run)
        lines.append(f"  {f'ranks {first}-{others[-1]}' if others else f'rank {first}'}: {shown}")
    return ValueError("\n".join([f"{what}:", *lines, f"{remedy} The group can still be used."]))
