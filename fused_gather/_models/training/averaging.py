"""Averages a split model's gradients over its replicas, as DDP does for plain parameters.

The same all-reduce serves the ranks of `context_parallel`: see engine/sums.py. FSDP2 averages what
it manages itself.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fused_gather._models import structure
from fused_gather._models.engine import sums
from fused_gather._models.training.replicas import Replicas
from fused_gather._torch import fsdp, names

# Each holds a copy of a block's gradients.
_MOST_IN_FLIGHT = 2
_active: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def release(model: nn.Module) -> None:
    """Its `Averager` then has no weights."""
    handles, buckets = _active.pop(model, ([], []))
    buckets.clear()
    for handle in handles:
        handle.remove()


class Averager:
    """Each block is a bucket, which is sent as soon as it and the later ones are complete."""

    def __init__(self, model: nn.Module, replicas: Replicas) -> None:
        self.model, self.replicas = model, replicas
        self.buckets = _buckets_of(model, replicas)
        self.is_paused = self._leaves_terms = self._is_due = False
        self._reset()
        release(model)  # another trainer may have had it
        handles, _ = _active[model] = [], self.buckets
        for at, bucket in enumerate(self.buckets):
            for each in bucket:
                was_learned = each.requires_grad  # it may be unfrozen later
                hook = functools.partial(self.note, at)
                handles.append(each.requires_grad_().register_post_accumulate_grad_hook(hook))
                each.requires_grad_(was_learned)

    def _reset(self) -> None:
        self._arrived: set[int] = set()
        self._num_sent = 0
        self._in_flight: dict[int, Any] = {}
        # Those that got more gradient after they were sent, as under a reentrant checkpoint.
        self._again: set[int] = set()

    @contextlib.contextmanager
    def leaving_terms(self) -> Iterator[None]:
        """For a forward and a backward pass. A user's hook still gets its whole gradient."""
        if self._leaves_terms or self.replicas.grid.sequence is None:
            yield
            return
        self._reset()  # the last pass may have raised
        weights = [x for bucket in self.buckets for x in bucket if not _has_other_hooks(x)]
        self._leaves_terms = True
        for each in weights:
            sums.set_averaged(each, True)
        try:
            yield
        finally:
            self._leaves_terms = False
            for each in weights:
                sums.set_averaged(each, False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Gradients only accumulate meanwhile. The next backward pass averages all of them."""
        units = [each for each in self.model.modules() if isinstance(each, FSDPModule)]
        before, self.is_paused = self.is_paused, True
        for each in units:
            each.set_requires_gradient_sync(False, recurse=False)
        try:
            with self.leaving_terms():
                yield
        finally:
            self.is_paused = before
            for each in units:
                each.set_requires_gradient_sync(not before, recurse=False)

    def note(self, at: int, weight: Tensor) -> None:
        self._is_due = self._is_due or self._leaves_terms or self.replicas.count > 1
        if self.is_paused or not self._is_due:
            return
        if not self._arrived:
            names.after_backward(self._finish)
        self._arrived.add(id(weight))
        if at < self._num_sent:
            self._again.add(at)
        while self._num_sent < len(self.buckets) and self._is_complete(self._num_sent):
            self._send(self._num_sent)
            self._num_sent += 1

    def _is_complete(self, at: int) -> bool:
        return all(id(each) in self._arrived for each in self.buckets[at] if each.requires_grad)

    def _finish(self) -> None:
        for at in range(self._num_sent, len(self.buckets)):
            self._send(at)
        self._receive(most=0)
        again, self._again = sorted(self._again), set()
        for at in again:
            self._send(at)
        self._receive(most=0)
        self._is_due = False
        self._reset()

    @torch.no_grad()
    def _send(self, at: int) -> None:
        weights = [each for each in self.buckets[at] if each.requires_grad]
        if self.replicas.count == 1:  # the ranks of one mesh use the same weights
            weights = [each for each in weights if each.grad is not None]
        if not weights:
            return
        self._receive(most=_MOST_IN_FLIGHT - 1)
        terms = [torch.zeros_like(_local(x)) if x.grad is None else _local(x.grad) for x in weights]
        # A weight that no replica used keeps no gradient, and the optimizer skips it.
        used = terms[0].new_ones(len(weights))
        for index in (index for index, each in enumerate(weights) if each.grad is None):
            used[index] = 0
        group = self.replicas.holders
        flat = names.flatten([*terms, used]).div_(group.size())
        work = dist.all_reduce(flat, group=group, async_op=True)
        self._in_flight[at] = work, weights, names.unflatten(flat, [*terms, used])

    def _receive(self, most: int) -> None:
        while len(self._in_flight) > most:
            at = next(iter(self._in_flight))
            work, weights, (*averages, used) = self._in_flight.pop(at)
            work.wait()
            if at not in self._again:
                _set_gradients(weights, averages, used)


@torch.no_grad()
def _set_gradients(weights: list[Tensor], averages: list[Tensor], used: Tensor) -> None:
    for index, each in enumerate(weights):
        if each.grad is None and used[index] != 0:
            each.grad = torch.empty_like(each)
    pairs = zip(weights, averages, strict=True)
    if found := [(_local(x.grad), average) for x, average in pairs if x.grad is not None]:
        names.foreach_copy(*zip(*found, strict=True))


def _has_other_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks) or len(weight._post_accumulate_grad_hooks or ()) > 1


def _buckets_of(model: nn.Module, replicas: Replicas) -> list[list[Tensor]]:
    """In the order of a backward pass."""
    units = fsdp.units_of(model)
    for unit in units:
        if missing := set(dist.get_process_group_ranks(replicas.peers)) - unit.ranks:
            raise ValueError(
                f"FSDP2 shards a {type(unit.module).__name__} over the ranks {sorted(unit.ranks)}, "
                f"so it would not hear of the batches of ranks {sorted(missing)}; give fully_shard "
                "a mesh with all replicas, of two dims if they are to hold the same shards"
            )
    seen = fsdp.ids_of_parameters(units)
    blocks, buckets = set(structure.blocks_of(model)), []
    for name, module in model.named_modules():
        found = [x for x in module.parameters(recurse=module in blocks) if id(x) not in seen]
        seen.update(map(id, found))
        for each in found:
            is_foreign = isinstance(each, DTensor) and each.device_mesh != replicas.grid.weights
            if is_foreign and each.requires_grad:
                raise ValueError(
                    f"{name} of {type(model).__name__} has a sharded weight that FSDP2 does not "
                    "manage, as peft's modules_to_save copies one; call fully_shard last"
                )
        buckets.append([each for each in found if each.is_floating_point() or each.is_complex()])
        if vars(module).get("sparse") is True and module.weight.requires_grad:
            raise NotImplementedError(
                f"{name} of {type(model).__name__} has sparse gradients, which a trainer cannot "
                "average for a split model; build it with sparse=False"
            )
    return [each for each in reversed(buckets) if each]


@torch.no_grad()
def start_alike(averager: Averager) -> None:
    """All replicas take the first one's weights and buffers."""
    weights = [each for bucket in averager.buckets for each in bucket]
    for each in map(_local, [*weights, *averager.model.buffers()]):
        if averager.replicas.count > 1 and each.numel() > 0:
            sent = each.contiguous()
            dist.broadcast(
                sent.view(-1).view(torch.uint8), group=averager.replicas.peers, group_src=0
            )
            if sent is not each and 0 not in each.stride():
                each.copy_(sent)
