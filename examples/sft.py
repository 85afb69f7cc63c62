"""Fine-tunes with TRL's SFTTrainer. It resumes from the last checkpoint in the folder, if any.

torchrun --standalone --nproc-per-node 4 -m examples.sft build/sft --stop-at 3  # 2 replicas of 2
torchrun --standalone --nproc-per-node 4 -m examples.sft build/sft
python -m examples.sft build/sft-alone  # the same steps in one process
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import fused_gather

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_STEP = 8


def chats(lengths: range) -> Dataset:
    def chat(length: int, ranks: int) -> list[dict[str, str]]:
        rows = [len(each) for each in torch.arange(length).chunk(ranks)]
        return [
            {"role": "user", "content": f"Split {length} rows over {ranks} ranks."},
            {"role": "assistant", "content": f"They get {', '.join(map(str, rows))}."},
        ]

    return Dataset.from_dict({"messages": [chat(x, 2 + x % 4) for x in lengths]})


class Stop(TrainerCallback):
    """Stands for an interruption."""

    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= state.global_step == self.step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--split", choices=["context", "tensor"], default="context")
    parser.add_argument("--size", type=int, default=2, help="the ranks of one replica")
    parser.add_argument("--stop-at", type=int, help="a step")
    options = parser.parse_args()
    args = SFTConfig(
        options.folder,
        per_device_train_batch_size=2,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=6,
        use_cpu=not torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    replicas = max(args.world_size // options.size, 1)
    if args.world_size > 1:
        names = "replicas", "split"
        mesh = init_device_mesh(args.device.type, (replicas, options.size), mesh_dim_names=names)
        getattr(fused_gather, f"{options.split}_parallel")(model.to(args.device), mesh["split"])
    args.gradient_accumulation_steps = ROWS_PER_STEP // (2 * replicas)

    data = {"train_dataset": chats(range(20, 68)), "eval_dataset": chats(range(70, 83))}
    trainer = SFTTrainer(model, args, callbacks=[Stop(options.stop_at)], **data)
    Path(options.folder).mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    if dist.is_initialized():
        dist.barrier()  # gloo can abort if Python exits while it still holds a tensor
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
