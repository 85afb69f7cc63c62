"""Transformers' `Trainer`, and so TRL's, with an `Accelerator` that has a split model.

That accelerator does most of the work. What is left is where `Trainer` counts the ranks itself.
"""

import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fused_gather._models.adapters import trl, versions
from fused_gather._models.adapters.accelerate import preparing
from fused_gather._models.adapters.transformers import models, trainer_checkpoints
from fused_gather._models.plans import weights
from fused_gather._models.training import averaging, checkpoints
from fused_gather._models.training.replicas import Replicas, grid_of


def after_accelerator(original: Callable[..., Any], trainer: Any) -> None:
    original(trainer)
    _adopt(trainer)


def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The model may have been split after the trainer was made."""
    if _adopt(trainer):
        checkpoints.reshard(trainer.model)
        weights.take_whole_states(trainer.model)
    try:
        return original(trainer, *args, **kwargs)
    finally:  # a later backward pass may be one replica's own
        averaging.release(trainer.model)


def make_loader(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Its workers' seeds and some of its samplers go by the rank."""
    if not _adopt(trainer):
        return original(trainer, *args, **kwargs)
    with trainer.as_replicas():
        loader = original(trainer, *args, **kwargs)
    dealer = getattr(loader, "batch_sampler", None)
    if not kwargs.get("is_training") and _fills_batches(dealer) and not trl.generates(trainer):
        preparing.add_methods(dealer, _WholeBatches)
    return loader


def _fills_batches(dealer: Any) -> bool:
    return getattr(dealer, "even_batches", False) and not (dealer.split_batches or dealer.drop_last)


class _WholeBatches(torch.utils.data.BatchSampler):
    """Evaluates the batches that one process would. Accelerate's own dealer fills the last one up
    with other rows, which changes its loss. A replica with none left repeats the first."""

    def __iter__(self: Any) -> Iterator[list[int]]:
        batches = list(self.batch_sampler)
        batches += batches[:1] * (-len(batches) % self.num_processes)
        return iter(batches[self.process_index :: self.num_processes])


def _adopt(trainer: Any) -> bool:
    if not hasattr(trainer.accelerator, "replicas") and grid_of(trainer.model) is not None:
        _forget_earlier_runs(trainer)
    preparing.adopt(trainer.accelerator, trainer.model)
    if not hasattr(trainer.accelerator, "replicas"):
        return False
    if not isinstance(trainer, _OfReplicas):
        own = vars(_OfReplicas) | vars(trainer_checkpoints.Methods)
        for name in filter(lambda x: x[1] != "_", own.keys() - _OUR_OWN):
            versions.require(trainer, name, "train a split model")
        for package in ("transformers", "trl")[: 1 + trl.is_trainer(trainer)]:
            versions.require_patches(package)
        _check(trainer.args)
        preparing.add_methods(trainer, _OfTrl if trl.is_trainer(trainer) else _OfReplicas)
    return True


def _forget_earlier_runs(trainer: Any) -> None:
    if getattr(trainer, "model_wrapped", trainer.model) is not trainer.model:
        raise ValueError(
            f"this {type(trainer).__name__} wrapped its model before that was split; make a new one"
        )
    trainer.accelerator.free_memory()  # its loaders
    vars(trainer).pop("_eval_dataloaders", None)


def _check(args: Any) -> None:
    refused = {
        "save_on_each_node": "each rank writes its own part, so save to a shared folder",
        "auto_find_batch_size": "one rank may run out of memory alone, so set the batch size",
        "use_liger_kernel": "its kernels would take a shard for the whole",
        "use_vllm": "TRL would send it one rank's part of the weights",
        "use_transformers_continuous_batching": "its attention cannot be split",
    }
    for name, reason in refused.items():
        if getattr(args, name, False):
            raise ValueError(f"{name}=True cannot serve a split model: {reason}; leave it out")


class _OfReplicas(trainer_checkpoints.Methods):
    """The methods that such a `Trainer` gets."""

    accelerator: Any
    current_flos: float
    label_smoother: Any
    compute_loss_func: Any

    @property
    def _stock(self) -> Any:
        return super()

    @property
    def replicas(self) -> Replicas:
        return self.accelerator.replicas

    @contextlib.contextmanager
    def as_replicas(self, **changes: int) -> Iterator[None]:
        """Meanwhile `args.world_size` and `args.process_index` count replicas."""
        before, self.args = self.args, copy.copy(self.args)
        own = {"num_processes": self.replicas.count, "process_index": self.replicas.index}
        state = vars(before.distributed_state) | own | changes
        self.args.distributed_state = types.SimpleNamespace(**state)
        try:
            yield
        finally:
            self.args = before

    def get_tp_size(self) -> int:
        """The accelerator counts each mesh once already."""
        return 1

    def get_total_train_batch_size(self, _: Any) -> int:
        with self.as_replicas():
            return self._stock.get_total_train_batch_size(self.args)

    def store_flos(self) -> None:
        self.current_flos /= self.replicas.size  # it adds up the world's
        self._stock.store_flos()

    def _without_logits(self, inputs: Any, step: str) -> Any:
        """Unless the user's code, or TRL's, may read them."""
        kinds = [x for x in type(self).__mro__ if not x.__module__.startswith(_KNOWN)]
        is_read = any(name in vars(x) for x in (self, *kinds) for name in (step, "compute_loss"))
        is_read = is_read or self.label_smoother is not None or self.compute_loss_func is not None
        if is_read or inputs.get("labels") is None or not models.can_skip_logits(self.model):
            return inputs
        return {**inputs, "skip_logits": True}

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._without_logits(inputs, "training_step")
        with preparing.among(self.replicas), self.accelerator.leaving_terms(model):
            return self._stock.training_step(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """As in one process, a batch's loss is a mean over its own tokens."""
        if prediction_loss_only:
            inputs = self._without_logits(inputs, "prediction_step")
        before = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        try:
            with preparing.among(self.replicas):
                return self._stock.prediction_step(
                    model, inputs, prediction_loss_only, *args, **kwargs
                )
        finally:
            self.args.average_tokens_across_devices = before


_OUR_OWN = {"_stock", "_next", "replicas", "as_replicas", "_without_logits"}
_KNOWN = "transformers.", "fused_gather."


class _OfTrl(trl.Methods, _OfReplicas):
    pass
