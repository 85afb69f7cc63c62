"""Transformers' Trainer, in processes of its own, since accelerate keeps global state."""

import copy
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from tests.models.families import assert_near, text, tiny
from tests.support.programs import ROOT, output_of, torchrun


def main(folder):
    import accelerate
    import transformers

    from examples.trainer import SplitOptimizer

    samples = [{key: x[i] for key, x in text(4, 13).items()} for i in range(4)]
    args = transformers.TrainingArguments(
        *[folder],
        **{"use_cpu": True, "max_steps": 4, "save_steps": 2, "save_only_model": True},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"learning_rate": 0.01, "adam_epsilon": 1e-4, "ddp_backend": "gloo"},
    )
    unsharded, mesh = tiny("llama", (9, 3), tie_word_embeddings=True), init_device_mesh("cpu", (2,))
    models = [fused_gather.tensor_parallel(copy.deepcopy(unsharded), mesh) for _ in range(2)]
    for model, checkpoint in zip(models, (None, f"{folder}/checkpoint-2"), strict=True):
        # Accelerate refuses tensor parallelism on CPU ranks.
        with mock.patch.object(accelerate.Accelerator, "multi_device", True):
            callbacks = [SplitOptimizer(checkpoint)]
            trainer = transformers.Trainer(model, args, train_dataset=samples, callbacks=callbacks)
            trainer.train(checkpoint)

    optimizer = torch.optim.AdamW(unsharded.parameters(), 0.01, eps=1e-4, weight_decay=0)
    for step in range(4):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
        optimizer.zero_grad()
        unsharded(**text(4, 13)).loss.backward()
        torch.nn.utils.clip_grad_norm_(unsharded.parameters(), 1.0)
        optimizer.step()
    for model in models:
        for ours, (name, x) in zip(model.parameters(), unsharded.named_parameters(), strict=True):
            assert_near(ours, x, name)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_training_and_resuming(tmp_path):
    output_of(*torchrun(2), "-m", __name__, tmp_path, cwd=ROOT)


if __name__ == "__main__":
    main(sys.argv[1])
