"""How a `Trainer` saves a split model, and resumes. See trainer.py."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fused_gather._models.plans import weights
from fused_gather._models.training import checkpoints


class Methods:
    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    replicas: Any
    as_replicas: Any
    get_total_train_batch_size: Any

    @property
    def _next(self) -> Any:
        return super()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and not hasattr(self.model, "peft_config"):  # peft gathers its own
            state_dict = weights.gather_state(self.model.state_dict(), self.args.should_save)
        self._next._save(output_dir, state_dict)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        before = self.is_distributed_loading_by_transformers
        self.is_distributed_loading_by_transformers: bool = True  # all ranks then take part
        try:
            self._next.save_model(*args, **kwargs)
        finally:
            self.is_distributed_loading_by_transformers = before

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        model = self.model
        # It would rename some families' weights, which only `from_pretrained` can read, whole.
        if is_renamed := hasattr(type(model), "gather_sharded_state_dict_for_save"):
            save = functools.partial(model.save_pretrained, save_original_format=False)
            model.save_pretrained = save
        try:
            self._next._save_checkpoint(*args, **kwargs)
        finally:
            if is_renamed:
                del model.save_pretrained
        dist.barrier()  # any rank may read it next

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        samples = self.get_total_train_batch_size(self.args)
        more = {"samples_per_step": samples}
        checkpoints.save_optimizer(
            Path(output_dir, "optimizer"), self.model, self.optimizer, **more
        )
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        folder, saved = Path(checkpoint), {}
        if checkpoints.is_saved(folder / "optimizer"):
            saved = checkpoints.load_optimizer(folder / "optimizer", self.model, self.optimizer)
        elif (folder / "optimizer.pt").exists():
            checkpoints.load_unsplit_optimizer(folder / "optimizer.pt", self.optimizer)
        if (folder / "scheduler.pt").exists():
            saved["schedule"] = torch.load(folder / "scheduler.pt", weights_only=True)
        if "schedule" in saved:  # format 4 has it beside the optimizer, without its empty parts
            self.lr_scheduler.load_state_dict(self.lr_scheduler.state_dict() | saved["schedule"])
        samples = self.get_total_train_batch_size(self.args)
        if saved.get("samples_per_step", samples) != samples and not self.args.ignore_data_skip:
            raise ValueError(
                f"{folder} took {saved['samples_per_step']} samples in a step, and this run takes "
                f"{samples}, so it would resume at another place in the data; adjust the batch "
                "size or gradient_accumulation_steps, or pass ignore_data_skip=True"
            )

    def _save_rng_state(self, output_dir: str) -> None:
        if self.replicas.is_first_of_mesh:
            with self.as_replicas():
                self._next._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str) -> None:
        """Further replicas take the earlier ones' states in turn. One alone has no index."""
        count = len(list(Path(checkpoint).glob("rng_state_*.pth"))) or 1
        with self.as_replicas(num_processes=count, process_index=self.replicas.index % count):
            self._next._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._skipped_weights = False
        self._next._load_from_checkpoint(checkpoint, *args, **kwargs)
        if self._skipped_weights and hasattr(self.model, "from_pretrained"):  # renamed ones
            whole = self.model.from_pretrained(checkpoint, dtype=self.model.dtype)
            self.model.load_state_dict(whole.state_dict())

    def _issue_warnings_after_load(self, result: Any) -> None:
        self._skipped_weights = bool(result.missing_keys and result.unexpected_keys)
        self._next._issue_warnings_after_load(result)

    def _load_best_model(self) -> None:
        checkpoints.reshard(self.model)
        self._next._load_best_model()
