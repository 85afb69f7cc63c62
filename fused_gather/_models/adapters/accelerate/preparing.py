"""An `Accelerator` that is given a split model takes each replica for one of its processes.

So it deals out batches, gathers and reduces as if each mesh were one rank. Which rank is the main
one, and which device it has, stay as they were.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fused_gather._collectives.gather import gather_ragged
from fused_gather._models import agreement
from fused_gather._models.adapters import versions
from fused_gather._models.adapters.accelerate import saved_state
from fused_gather._models.plans import holders, weights
from fused_gather._models.training import averaging, checkpoints
from fused_gather._models.training.replicas import Replicas, grid_of

# Whose ranks the library's free functions gather from at the moment, if not the world's.
active: contextvars.ContextVar[Replicas | None] = contextvars.ContextVar("active", default=None)


@contextlib.contextmanager
def among(replicas: Replicas) -> Iterator[None]:
    token = active.set(replicas)
    try:
        yield
    finally:
        active.reset(token)


@contextlib.contextmanager
def posing_as(**values: int) -> Iterator[None]:
    """For code that reads the library's global state, and not its accelerator's."""
    from accelerate.state import AcceleratorState, PartialState

    states = [vars(AcceleratorState()), vars(PartialState())]
    before = [{name: each[name] for name in values} for each in states]
    for each in states:
        each.update(values)
    try:
        yield
    finally:
        for each, own in zip(states, before, strict=True):
            each.update(own)


def gather(original: Callable[..., Any], tensor: Any) -> Any:
    if (replicas := active.get()) is None:
        return original(tensor)
    from accelerate.utils import recursively_apply

    def join(own: Tensor) -> Tensor:
        own = torch.atleast_1d(holders.whole(own.detach()))
        return own.clone() if replicas.count == 1 else gather_ragged(own, 0, None, replicas.peers)

    return recursively_apply(join, tensor, error_on_other_type=True)


def gather_objects(original: Callable[..., Any], object: Any) -> Any:
    if (replicas := active.get()) is None:
        return original(object)
    found: list[Any] = [None] * replicas.count
    dist.all_gather_object(found, object, replicas.peers)
    return [each for own in found for each in own]


def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    for each in args:  # before any loader among them
        adopt(accelerator, each)
    return original(accelerator, *args, **kwargs)


def prepare_model(
    original: Callable[..., Any],
    accelerator: Any,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    if not adopt(accelerator, model):
        return original(accelerator, model, device_placement, evaluation_mode)
    checkpoints.reshard(model)
    weights.take_whole_states(model)
    # In evaluation mode it leaves out DDP, which takes no DTensor.
    prepared = original(accelerator, model, device_placement, True)
    if not evaluation_mode:
        averager = accelerator.averagers[model] = averaging.Averager(model, accelerator.replicas)
        averaging.start_alike(averager)
    return prepared


def adopt(accelerator: Any, model: Any) -> bool:
    """Returns whether the model is split."""
    if (grid := grid_of(model)) is None:
        return False
    if isinstance(accelerator, _OfReplicas):
        accelerator.replicas.check(model, grid)
        return True
    _check(accelerator, model, grid.mesh.device_type)
    accelerator.replicas, accelerator.averagers = Replicas(grid), {}
    add_methods(accelerator, _OfReplicas)
    return True


def add_methods(instance: Any, methods: Any) -> None:
    """Through a subclass that keeps the name, as FSDP2 does for a module."""
    kind: Any = type(instance)
    instance.__class__ = _subclass(methods, kind)


@functools.cache
def _subclass(methods: type, kind: type) -> type:
    return type(kind.__name__, (methods, kind), {"__module__": kind.__module__})


def _check(accelerator: Any, model: nn.Module, device_type: str) -> None:
    versions.require_patches("accelerate")
    name, kind = type(model).__name__, accelerator.distributed_type.value
    if accelerator.parallelism_config is not None or not (kind == "NO" or kind.startswith("MULTI")):
        raise ValueError(
            f"this {name} is split already, and Accelerate is set up for "
            f"{accelerator.parallelism_config or kind}; leave that out, and to shard the replicas "
            "call fully_shard on the split model"
        )
    if accelerator.num_processes != dist.get_world_size() or accelerator.device.type != device_type:
        raise ValueError(
            f"this {name} is split over {device_type} ranks in a world of {dist.get_world_size()}, "
            f"but Accelerate runs {accelerator.num_processes} on {accelerator.device.type}; launch "
            "with torchrun, and on CPU ranks pass use_cpu=True, or cpu=True to Accelerator"
        )
    if accelerator._dataloaders:
        raise ValueError(
            f"a DataLoader was prepared before this split {name}, and deals each of its ranks "
            "another batch; prepare the model first, or both in one call"
        )
    if accelerator.dispatch_batches:
        raise ValueError(
            f"dispatch_batches=True deals each rank of this {name} another batch; leave it out"
        )


class _OfReplicas(saved_state.Methods):
    """The methods that such an `Accelerator` gets."""

    replicas: Replicas
    averagers: dict[nn.Module, averaging.Averager]
    dataloader_config: Any

    @property
    def _stock(self) -> Any:
        return super()

    @property
    def num_processes(self) -> int:
        return self.replicas.count

    @property
    def process_index(self) -> int:
        return self.replicas.index

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        self.dataloader_config.dispatch_batches = False  # the default for an iterable dataset
        for mesh in self.replicas.grid.meshes:  # the loader may draw its seed now
            agreement.share_generators(mesh)
        return self._stock.prepare_data_loader(*args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = self._stock.prepare_scheduler(scheduler)
        if prepared is not scheduler:  # it steps once for each process
            prepared.step = posing_as(num_processes=self.num_processes)(prepared.step)
        return prepared

    @contextlib.contextmanager
    def split_between_processes(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            with posing_as(num_processes=self.num_processes, process_index=self.process_index):
                own = stack.enter_context(self._stock.split_between_processes(*args, **kwargs))
            yield own

    def gather(self, tensor: Any) -> Any:
        with among(self.replicas):
            return self._stock.gather(tensor)

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        with among(self.replicas):
            return self._stock.gather_for_metrics(*args, **kwargs)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        from accelerate.utils import recursively_apply

        def add_up(own: Tensor) -> Tensor:
            total = holders.whole(own).clone()
            op = dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM
            dist.all_reduce(total, op, self.replicas.peers)
            return total.div_(self.num_processes) if reduction == "mean" else total

        return recursively_apply(add_up, tensor, error_on_other_type=True)

    def _averagers_of(self, *models: nn.Module) -> list[averaging.Averager]:
        inner = [self._stock.unwrap_model(each, keep_torch_compile=False) for each in models]
        return [each for model, each in self.averagers.items() if model in (*models, *inner)]

    def no_sync(self, model: nn.Module) -> Any:
        found = self._averagers_of(model)
        return found[0].paused() if found else self._stock.no_sync(model)

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        with self._stock.accumulate(*models), self.leaving_terms(*models):
            yield

    @contextlib.contextmanager
    def leaving_terms(self, *models: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._averagers_of(*models):
                stack.enter_context(each.leaving_terms())
            yield
