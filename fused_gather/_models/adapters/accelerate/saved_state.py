"""How an `Accelerator` saves a split model, and loads it. See accelerate.py."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from fused_gather._models.plans import weights
from fused_gather._models.training import checkpoints
from fused_gather._models.training.replicas import grid_of


class Methods:
    _optimizers: list[Any]
    _models: list[Any]

    @property
    def _next(self) -> Any:
        return super()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Only `save_state` passes `unwrap=False`, and it saves the shards."""
        state = self._next.get_state_dict(model, unwrap)
        if not unwrap or grid_of(model) is None:
            return state
        return weights.gather_state(state, self._next.is_local_main_process)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        def save(models: list[Any], states: list[Any], folder: str) -> None:
            # The user's own hooks have taken out what they saved.
            for at, model in reversed(list(enumerate(models[: len(states)]))):
                if grid_of(model) is not None:
                    checkpoints.save_model(Path(folder, f"split_model_{at}"), model)
                    del states[at]
            for name, *pair in optimizers:
                checkpoints.save_optimizer(Path(folder, name), *pair)

        with self._own_optimizers() as optimizers, self._next.register_save_state_pre_hook(save):
            folder = self._next.save_state(*args, **kwargs)
        dist.barrier()
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        def load(models: list[Any], folder: str) -> None:
            for at, model in reversed(list(enumerate(models))):
                if grid_of(model) is not None:
                    checkpoints.load_model(Path(folder, f"split_model_{at}"), models.pop(at))
            for name, *pair in optimizers:
                checkpoints.load_optimizer(Path(folder, name), *pair)

        with self._own_optimizers() as optimizers, self._next.register_load_state_pre_hook(load):
            return self._next.load_state(*args, **kwargs)

    @contextlib.contextmanager
    def _own_optimizers(self) -> Iterator[list[Any]]:
        """Hides those of split models from Accelerate, which would save one rank's part."""
        every, own = self._optimizers, []
        for at, optimizer in enumerate(every):
            held = {id(each) for group in optimizer.param_groups for each in group["params"]}
            for model in filter(grid_of, self._models):
                checkpoints.reshard(model)
                if not held.isdisjoint(map(id, model.parameters())):
                    own.append((f"split_optimizer_{at}", model, optimizer))
                    break
        self._optimizers = [each for each in every if all(each is not x[2] for x in own)]
        try:
            yield own
        finally:
            self._optimizers = every
