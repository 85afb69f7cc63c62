"""Lets transformers' `Trainer` resume a model that `tensor_parallel` has split.

`Trainer` would save only one rank's part of the optimizer, and so asks for `save_only_model=True`.
Pass that, and `callbacks=[SplitOptimizer(checkpoint)]`, with the folder to resume from or None.
"""

from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from transformers import TrainerCallback


class SplitOptimizer(TrainerCallback):
    def __init__(self, checkpoint: str | None = None) -> None:
        self.checkpoint = checkpoint

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}", "optimizer")
        dcp.save(_state_of(**parts), checkpoint_id=folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.checkpoint is not None:
            saved = _state_of(**parts)
            dcp.load(saved, checkpoint_id=Path(self.checkpoint, "optimizer"))
            set_optimizer_state_dict(parts["model"], parts["optimizer"].optimizer, saved["state"])
            parts["lr_scheduler"].load_state_dict(saved["schedule"])


def _state_of(model: Any, optimizer: Any, lr_scheduler: Any, **_: Any) -> dict[str, Any]:
    state = get_optimizer_state_dict(model, optimizer.optimizer)
    return {"state": state, "schedule": lr_scheduler.state_dict()}
