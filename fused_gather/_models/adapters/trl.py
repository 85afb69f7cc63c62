"""What TRL's trainers need beyond `Trainer`'s."""

import types
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fused_gather._models.adapters.accelerate import preparing
from fused_gather._models.engine import shards
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.plans import holders
from fused_gather._models.training.replicas import Replicas, grid_of


def is_trainer(trainer: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def generates(trainer: Any) -> bool:
    """As GRPO's does, whose groups of completions may span replicas."""
    return hasattr(trainer.args, "steps_per_generation")


def hash_weights(original: Callable[..., str], module: nn.Module) -> str:
    """It names a cache of the reference model's results. One weight at a time is whole."""
    if grid_of(module) is None:
        return original(module)

    def alone(tensor: Tensor) -> str:
        return original(types.SimpleNamespace(state_dict=lambda: {"": holders.whole(tensor)}))

    return "".join(alone(each) for _, each in sorted(module.state_dict().items()))


def score(original: Callable[..., Any], *args: Any) -> Any:
    """The fused head, which gets whole tensors. Each rank scores its share of the tokens."""
    if (replicas := preparing.active.get()) is None:
        return original(*args)
    grid, count = replicas.grid, len(args[0])
    rows, shared = (0,) * len(grid.axes), (SHARED,) * len(grid.axes)
    # The weight and the bias come second and third. Any other tensor has a row for each token.
    own = [
        shards.take(each, shared if at in (1, 2) else rows, grid)
        if isinstance(each, Tensor)
        else each
        for at, each in enumerate(args)
    ]
    return tuple(
        None if x is None else shards.move(x, rows, grid.unsplit, (count, *x.shape[1:]), grid)
        for x in original(*own)
    )


class Methods:
    args: Any
    model: Any
    replicas: Replicas

    @property
    def _trls(self) -> Any:
        return super()

    def get_train_dataloader(self) -> Any:
        _check_head(self.model)
        if generates(self):
            self._count_generations_once()
        return self._trls.get_train_dataloader()

    def _count_generations_once(self) -> None:
        """GRPO's arguments count all ranks. Its sampler divides by this, as for its own split."""
        args, count = self.args, self.replicas.count
        self._tp_size = self.replicas.size
        sizes = [(args.generation_batch_size // self._tp_size, args.num_generations, "train")]
        if args.eval_strategy != "no":
            group = getattr(args, "num_generations_eval", None) or args.num_generations
            sizes.append((args.per_device_eval_batch_size * count, group, "eval"))
        for size, group, name in sizes:
            if size % group != 0:
                raise ValueError(
                    f"the {count} replicas of this split model generate {size} completions at a "
                    f"time, which is no multiple of num_generations={group}; change that, or "
                    f"per_device_{name}_batch_size"
                )

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """A reward may depend on a judge or a clock, and the ranks of a mesh must train on one."""
        rewards = self._trls._calculate_rewards(*args, **kwargs).contiguous()
        for mesh in self.replicas.grid.meshes:
            dist.broadcast(rewards, group=mesh.get_group(), group_src=0)
        return rewards

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The main process stores them beside the dataset, but each rank has its own in memory."""
        with preparing.posing_as(**{} if dataset.cache_files else {"process_index": 0}):
            return self._trls._precompute_ref_logps(dataset, *args, **kwargs)

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        with preparing.among(self.replicas):
            return self._trls.compute_ref_log_probs(*args, **kwargs)


def _check_head(model: Any) -> None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(head, FSDPModule):
        raise ValueError(
            f"TRL reads the head's weight of this {type(model).__name__} without calling the head, "
            "so FSDP2 would not reduce its gradient; shard the blocks and the model, not the head"
        )
