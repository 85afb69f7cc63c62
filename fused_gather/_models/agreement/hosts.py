"""Exchanges of a few bytes between the hosts of a group, which never wait for a GPU."""

import collections
import weakref
from typing import Any

import torch
import torch.distributed as dist

from fused_gather import _groups
from fused_gather._collectives.gather import gather_ragged
from fused_gather._native import native
from fused_gather._torch import names

_of_groups: weakref.WeakKeyDictionary[Any, "Hosts"] = weakref.WeakKeyDictionary()


class Hosts:
    """One for each group, which all models that are split over it share."""

    def __init__(self, name: str, group: Any) -> None:
        self.name, (self.rank, self.size) = name, _groups.place_in(name)
        self.num_calls = 0
        # For earlier calls whose values are on their way from the GPU: the number, and the inputs.
        self.unread: collections.deque[tuple[int, Any]] = collections.deque()
        self._has_peers = self.size > 1 and dist.get_backend(group) != "fake"
        self._store, self._turn = None, 0
        if self._has_peers and native.serves_only_gpus(name):
            store = group.get_group_store()
            # An earlier group of this name may have left its keys.
            life = store.add(f"fused_gather/hosts/{self.rank}", 1)
            self._store = dist.PrefixStore(f"fused_gather/hosts/life {life}", store)

    @staticmethod
    def of(name: str) -> "Hosts":
        group = names.resolve_process_group(name)
        if group not in _of_groups:
            _of_groups[group] = Hosts(name, group)
        return _of_groups[group]

    def exchange(self, own: bytes, is_same_length: bool = False) -> list[bytes]:
        """What each rank passed."""
        if not self._has_peers:
            return [own] * self.size
        if self._store is not None:
            return self._through_store(self._store, own)
        sizes = [len(own)] * self.size if is_same_length else None
        with names.without_modes():
            sent = torch.frombuffer(bytearray(own), dtype=torch.uint8)
            joined, sizes = gather_ragged(sent, 0, sizes, self.name, return_sizes=True)
            return [each.numpy().tobytes() for each in joined.split(sizes)]

    def _through_store(self, store: Any, own: bytes) -> list[bytes]:
        self._turn += 1
        store.set(f"{self._turn}/{self.rank}", own)
        found = store.multi_get([f"{self._turn}/{rank}" for rank in range(self.size)])
        store.delete_key(f"{self._turn - 1}/{self.rank}")  # all ranks are past it
        return found
