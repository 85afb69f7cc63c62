"""Saves format-4/trainer, after two of four steps. Run it with that release, on torch 2.11:

torchrun --nproc-per-node=2 -m tests.ops.saved.trainer_4
"""

import os
import shutil
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fused_gather

FOLDER = Path(__file__).parent / "format-4" / "trainer"
ROWS = [dict.fromkeys(("input_ids", "labels"), (torch.arange(5) * 3 + at) % 11) for at in range(8)]
OPTIONS = {
    **{"use_cpu": True, "max_steps": 4, "per_device_train_batch_size": 2, "logging_steps": 1},
    **{"learning_rate": 0.01, "adam_epsilon": 1e-3, "train_sampling_strategy": "sequential"},
}


def make():
    import transformers

    sizes = {"hidden_size": 6, "intermediate_size": 5, "vocab_size": 11, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=3, num_key_value_heads=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for index, each in enumerate(model.parameters()):
        each.data = (torch.arange(each.numel()) ** 2 + index).sin().view_as(each) / 2
    return model


def main():
    import accelerate
    import transformers
    from examples.trainer import SplitOptimizer

    options = {"save_steps": 2, "save_only_model": True, "ddp_backend": "gloo"}
    args = transformers.TrainingArguments("run", **OPTIONS, **options)
    model = fused_gather.tensor_parallel(make(), init_device_mesh("cpu", (2,)))
    with mock.patch.object(accelerate.Accelerator, "multi_device", True):
        transformers.Trainer(model, args, train_dataset=ROWS, callbacks=[SplitOptimizer()]).train()
    dist.barrier()
    if dist.get_rank() == 0:
        os.remove("run/checkpoint-2/training_args.bin")
        shutil.move("run/checkpoint-2", FOLDER)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
