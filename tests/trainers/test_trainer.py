"""Transformers' `Trainer` and `Seq2SeqTrainer`, beside one process."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from fused_gather import context_parallel, disable
from fused_gather._models.adapters import patches, versions
from fused_gather._patches.changes import Wrap
from tests.models.families import tiny
from tests.models.test_sums import Sent
from tests.ops.saved import trainer_4
from tests.support.errors import assert_says, common_error
from tests.support.world import on_ranks
from tests.trainers.runs import (
    PATHS,
    Layout,
    arguments,
    assert_same,
    compare,
    in_one_process,
    launched,
    layouts,
    llama,
    outcome,
    token_rows,
    tokenizer,
)

slow = pytest.mark.slow


def samples(count, seed=0):
    return [{"input_ids": each, "labels": each} for each in token_rows(count, seed)]


def figures(prediction):
    found, labels = prediction.predictions, prediction.label_ids
    weighted = (np.where(labels != -100, labels, 0).sum(1) * np.arange(len(labels))).sum()
    return {"rows": len(labels), "order": weighted, "logits": found[labels != -100].std()}


def make(world, folder, model, data=None, **options):
    import transformers

    args = transformers.TrainingArguments(**arguments(world, folder, **options))
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    data = samples(32) if data is None else data
    return transformers.Trainer(model, args, collator, data, samples(5, 1), compute_metrics=figures)


def check_training(world, layout, folder, prepare=llama, tolerance=1e-3, **options):
    def run(split, replicas):
        steps = {"gradient_accumulation_steps": 2 * replicas}
        trainer = make(world, folder, split(prepare()), eval_strategy="steps", **steps | options)
        trainer.train()
        return trainer

    trainer = compare(world, layout, run, tolerance=tolerance)
    saved = type(prepare()).from_pretrained(
        trainer.state.best_model_checkpoint or folder / "checkpoint-3"
    )
    for name, value in outcome(trainer)[1].items():
        assert torch.equal(saved.state_dict()[name], value), name
    dist.barrier()


@pytest.mark.core
@layouts("cp2", "tp2", slow=["cp2, cp"])
@on_ranks(2, paths=PATHS)
def test_training_and_evaluation(world, layout, tmp_path):
    check_training(world, layout, tmp_path)


@layouts(
    "dp2 cp2",
    "dp2 tp2",
    slow=["cp2 tp2", "cp2 dp2", "dp2 tp2, dp", "dp2 cp2, dp cp", "dp2 cp2, dp"],
)
@on_ranks(4, paths=PATHS)
def test_the_other_ranks_are_replicas(world, layout, tmp_path):
    check_training(world, layout, tmp_path)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"use_reentrant": True},
        },
        {"label_smoothing_factor": 0.1, "include_num_input_tokens_seen": "non_padding"},
        {"optim": "adafactor", "load_best_model_at_end": True, "save_steps": 1},
    ],
    ids=["reentrant", "own loss", "best model"],
)
@layouts("cp2", "tp2")
@on_ranks(2, paths=("staged",))
def test_other_arguments(world, layout, tmp_path, options):
    check_training(world, layout, tmp_path, **options)


@slow
@on_ranks(2, paths=("staged",))
def test_under_torch_compile(world, tmp_path):
    def run(split, _):
        options = {"torch_compile_backend": "aot_eager", "save_strategy": "no"}
        rows = [dict.fromkeys(("input_ids", "labels"), each[:3] * 3) for each in token_rows(32)]
        trainer = make(world, tmp_path, split(llama(num_hidden_layers=1)), rows, **options)
        trainer.train()
        return trainer

    compare(world, Layout("cp2"), run)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(32))


@slow
@layouts("dp2 cp2")
@on_ranks(4, paths=("staged",))
def test_an_iterable_dataset(world, layout, tmp_path):
    def run(split, replicas):
        steps = {"gradient_accumulation_steps": 2 * replicas, "save_strategy": "no"}
        trainer = make(world, tmp_path, split(llama()), Stream(), **steps)
        trainer.train()
        return trainer

    compare(world, layout, run)


@slow
@on_ranks(2, paths=("staged",))
def test_workers_draw_the_same_masks_in_a_model_that_is_split_late(world, tmp_path):
    import transformers

    def run(split, _):
        args = arguments(world, tmp_path, dataloader_num_workers=1, save_strategy="no")
        tokens = tokenizer()
        tokens.mask_token = "w5"
        trainer = transformers.Trainer(
            tiny("bert", head="ForMaskedLM"),
            transformers.TrainingArguments(**args),
            transformers.DataCollatorForLanguageModeling(tokens, mlm_probability=0.5),
            [{"input_ids": each} for each in token_rows(32)],
        )
        trainer.predict([{"input_ids": [4, 5]}] * 4)
        split(trainer.model)
        transformers.set_seed(0)
        trainer.train()
        return trainer

    torch.multiprocessing.current_process().daemon = False
    compare(world, Layout("cp2"), run)


@layouts("cp2", slow=["tp2"])
@on_ranks(2, paths=PATHS)
def test_seq2seq(world, layout, tmp_path):
    import transformers
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    from fused_gather import tensor_parallel

    plan = {"*.block.*.layer.*.DenseReluDense.wi": ColwiseParallel()}
    plan |= {"*.block.*.layer.*.DenseReluDense.wo": RowwiseParallel()}

    def run(split, _):
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 19, "num_heads": 3, "decoder_start_token_id": 0}
        model = tiny("t5", head="ForSeq2SeqLM", num_decoder_layers=2, **sizes).to(world.device)
        if isinstance(split, functools.partial):
            model = (
                split(model) if "cp" in layout.sizes else tensor_parallel(model, world.mesh, plan)
            )
        options = {"predict_with_generate": True, "generation_max_length": 6, "eval_steps": 3}
        trainer = transformers.Seq2SeqTrainer(
            model,
            transformers.Seq2SeqTrainingArguments(
                **arguments(world, tmp_path, eval_strategy="steps", **options)
            ),
            transformers.DataCollatorForSeq2Seq(tokenizer(), model),
            samples(32),
            samples(5, 1),
            compute_metrics=lambda x: {"rows": len(x.predictions), "sum": x.predictions.sum()},
        )
        trainer.train()
        return trainer

    compare(world, layout, run)


@on_ranks(2, paths=PATHS)
def test_gradients_are_sent_once_for_each_step_of_the_optimizer(world, tmp_path):
    with launched(world):
        model = Layout("cp2").split(world, llama())
        options = {"max_steps": 1, "gradient_accumulation_steps": 3, "save_strategy": "no"}
        trainer = make(world, tmp_path, model, **options)
        model(input_ids=torch.ones(1, 3, dtype=torch.long, device=world.device))  # shares weights
        with Sent() as sent:
            trainer.train()
    # Each weight comes with a flag, and a loss is one number.
    parts = [*model.model.layers, model.model.norm, model.model.embed_tokens]
    expected = [sum(x.numel() + 1 for x in each.parameters()) for each in parts]
    assert sorted(each for each in sent.sizes if each > 1) == sorted(expected)


@on_ranks(2, paths=("staged",))
def test_logits_are_skipped_only_where_nobody_reads_them(world, tmp_path):
    def skipped(run, **options):
        seen, model = [], Layout("cp2").split(world, llama())
        model.register_forward_hook(lambda _, __, output: seen.append(output.logits is None))
        with launched(world):
            run(make(world, tmp_path, model, max_steps=1, save_strategy="no", **options))
        return set(seen)

    assert skipped(lambda x: x.train()) == {True}
    assert skipped(lambda x: x.evaluate(), prediction_loss_only=True) == {True}
    assert skipped(lambda x: x.evaluate()) == {False}
    assert skipped(lambda x: x.train(), label_smoothing_factor=0.1) == {False}


def with_lora(model):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, target_modules="all-linear", lora_dropout=0.2)
    return peft.get_peft_model(model, config)


def check_resuming(world, folder, first, second, adapt=lambda split: split(llama()), **options):
    """With dropout, so that the random state counts. Either layout may be one process."""

    def run(layout, name, checkpoint=None):
        def train(split):
            steps = {"gradient_accumulation_steps": 4 // (layout.replicas if layout else 1)}
            steps |= {"per_device_train_batch_size": 1}
            own = {"max_steps": 4, "save_steps": 2, "warmup_steps": 3} | steps | options
            trainer = make(world, folder / name, adapt(split), **own)
            trainer.train(checkpoint and str(checkpoint))
            for weight, state in trainer.optimizer.state.items():  # each rank has only its piece
                if "exp_avg" in state and hasattr(weight, "placements"):
                    assert state["exp_avg"].placements == weight.placements
            return outcome(trainer)

        if layout is None:
            return in_one_process(world, lambda: train(lambda x: x))
        with launched(world):
            return train(functools.partial(layout.split, world))

    expected = run(first, "first")
    actual = run(second, "second", folder / "first" / "checkpoint-2")
    assert_same(actual, expected, ignored=("train_loss",))


def with_dropout(split):
    return split(tiny("gpt_neox", (3, 3), hidden_dropout=0.2))


@pytest.mark.core
@layouts("tp2", slow=["cp2"])
@on_ranks(2, paths=PATHS)
def test_resuming(world, layout, tmp_path):
    check_resuming(world, tmp_path, layout, layout, with_dropout)


@slow
@layouts("tp2", "cp2")
@on_ranks(2, paths=PATHS)
def test_resuming_experts_under_adafactor(world, layout, tmp_path):
    def adapt(split):
        return split(tiny("mixtral", (3, 1), output_router_logits=True))

    check_resuming(world, tmp_path, None, layout, adapt, optim="adafactor")
    check_resuming(world, tmp_path / "again", layout, layout, adapt, optim="adafactor")


@slow
@pytest.mark.parametrize("is_first", [True, False], ids=["lora first", "split first"])
@layouts("tp2", "cp2")
@on_ranks(2, paths=PATHS)
def test_resuming_with_lora(world, layout, tmp_path, is_first):
    def adapt(split):
        return split(with_lora(llama())) if is_first else with_lora(split(llama()))

    check_resuming(world, tmp_path, layout, layout, adapt)


@slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Layout("tp4"), Layout("dp2 cp2", "dp cp")),
        (Layout("dp2 tp2", "dp"), Layout("cp2 tp2")),
        (None, Layout("dp2 tp2")),
        (Layout("cp4"), Layout("dp4 tp1")),
    ],
    ids=str,
)
@on_ranks(4, paths=PATHS)
def test_resuming_under_another_split(world, tmp_path, first, second):
    check_resuming(world, tmp_path, first, second)


@layouts("tp2", slow=["cp2"])
@on_ranks(2, paths=PATHS)
def test_resuming_with_a_scaler(world, layout, tmp_path):
    """Accelerate makes none for the CPU. This one doubles its scale in each step."""
    found = []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        with launched(world):
            model = layout.split(world, llama())
            trainer = make(world, tmp_path, model, save_steps=2, max_grad_norm=0)
            scaler = torch.amp.GradScaler(world.device, 4.0, growth_interval=1)
            trainer.accelerator.scaler = scaler
            trainer.train(checkpoint)
            found.append(outcome(trainer))
            assert scaler.get_scale() == 32
    assert_same(*found, ignored=("train_loss",))


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_a_checkpoint_of_format_4_resumes(world, tmp_path):
    """saved/trainer_4.py wrote it, through the callback that the example had then."""
    import transformers

    def run(split, checkpoint=None):
        args = transformers.TrainingArguments(tmp_path, **trainer_4.OPTIONS)
        trainer = transformers.Trainer(split(trainer_4.make()), args, train_dataset=trainer_4.ROWS)
        trainer.train(checkpoint)
        return outcome(trainer)

    expected = in_one_process(world, lambda: run(lambda x: x))
    with launched(world):
        split = functools.partial(Layout("tp2").split, world)
        actual = run(split, str(trainer_4.FOLDER))
    assert_same(actual, expected, ignored=("train_loss", "total_flos"))


@on_ranks(2, paths=("staged",))
def test_what_cannot_be_right_is_refused(world, tmp_path):
    def refusal(**options):
        with launched(world):
            model = Layout("cp2").split(world, llama())
            checkpoint = options.pop("checkpoint", None)
            return common_error(lambda: make(world, tmp_path, model, **options).train(checkpoint))

    assert_says(refusal(save_on_each_node=True), "save_on_each_node", "shared folder")
    assert_says(refusal(accelerator_config={"dispatch_batches": True}), "dispatch_batches")
    with launched(world):
        make(world, tmp_path, Layout("cp2").split(world, llama()), max_steps=1).train()
    error = refusal(checkpoint=True, gradient_accumulation_steps=1)
    assert_says(error, "4 samples in a step", "takes 2", "ignore_data_skip")


@slow
@on_ranks(4, paths=("staged",))
def test_fsdp_that_leaves_out_a_replica_is_refused(world, tmp_path):
    with launched(world):
        model = fully_shard(
            context_parallel(llama(), world.mesh_2d["tp"]), mesh=world.mesh_2d["tp"]
        )
        with pytest.raises(ValueError, match="would not hear of the batches of ranks"):
            make(world, tmp_path, model).train()


@on_ranks(2, paths=("staged",))
def test_a_library_whose_function_has_changed_is_refused_only_when_it_is_used(world, tmp_path):
    import transformers

    change = Wrap("transformers.trainer:Trainer.evaluate", "self, other", print)
    with launched(world), mock.patch.object(versions, "unpatched", []):
        patches._add(change, transformers)
        make(world, tmp_path, llama())
        with pytest.raises(NotImplementedError, match=r"Trainer\.evaluate is not as a split model"):
            make(world, tmp_path, context_parallel(llama(), world.mesh))


@on_ranks(2, paths=("staged",))
def test_a_model_that_is_not_split_trains_as_on_stock(world, tmp_path):
    import transformers

    def run():
        with launched(world):
            trainer = make(world, tmp_path, llama(), save_strategy="no")
            trainer.train()
            assert type(trainer) is transformers.Trainer and trainer.accelerator.num_processes == 2
            return outcome(trainer)

    stock = run()
    context_parallel(llama(), world.mesh)
    assert hasattr(transformers.Trainer.train, "fused_gather")
    assert_same(run(), stock, tolerance=0)
    disable()
    assert not hasattr(transformers.Trainer.train, "fused_gather")
