"""TRL's trainers, beside one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.support.counting import Arithmetic
from tests.support.world import on_ranks
from tests.trainers.runs import (
    PATHS,
    Layout,
    arguments,
    compare,
    launched,
    layouts,
    llama,
    token_rows,
    tokenizer,
    words,
)

trl = pytest.importorskip("trl")
slow = pytest.mark.slow


def lora():
    import peft

    return peft.LoraConfig(r=3, target_modules="all-linear")


def dataset(count, seed=0, **columns):
    """Each column is made from two rows of tokens."""
    import datasets

    pairs = list(zip(token_rows(count, seed), token_rows(count, seed + 50), strict=True))
    made = {name: [make(words(x), words(y)) for x, y in pairs] for name, make in columns.items()}
    return datasets.Dataset.from_dict(made)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


PREFERENCES = {
    "prompt": lambda x, _: x,
    "chosen": lambda _, y: f" {y}",
    "rejected": lambda x, _: f" {x}",
}


def check(world, layout, folder, kind, columns, options=(), more=None, head="ForCausalLM", **how):
    """In float32, unless the options say otherwise. TRL's other defaults stay."""
    if world.rank == 0:  # from where TRL loads a reference model
        with launched(world, is_alone=True):
            llama(head, **{"num_labels": 1} if "Class" in head else {}).save_pretrained(
                folder / "base"
            )
    dist.barrier()

    def run(split, replicas):
        import transformers

        def load():
            kind = getattr(transformers, f"AutoModel{head}")
            return kind.from_pretrained(folder / "base", use_kernels=False)

        own = {"per_device_train_batch_size": 2 * replicas, "bf16": False, "eval_strategy": "steps"}
        own |= {"per_device_eval_batch_size": 2 * replicas, "eval_steps": 3, "save_steps": 2}
        own |= {"model_init_kwargs": {"use_kernels": False}}  # for a reference model on a GPU
        trainer = getattr(trl, f"{kind}Trainer")(
            split(load()),
            args=getattr(trl, f"{kind}Config")(**arguments(world, folder, **own | dict(options))),
            train_dataset=dataset(48, **columns),
            eval_dataset=dataset(4, 1, **columns),
            processing_class=tokenizer(),
            **(more(lambda: split(load())) if more else {}),
        )
        trainer.train()
        return trainer

    if layout.replicas > 1:  # the one process has larger batches: other padding, and other means
        how["ignored"] = (*how.get("ignored", ()), "total_flos", "eval_loss")
    return compare(world, layout, run, **how)


def with_reference(load):
    return {"ref_model": load()}


def with_lora(_):
    return {"peft_config": lora()}


@pytest.mark.core
@layouts("cp2", slow=["tp2"])
@on_ranks(2, paths=PATHS)
def test_sft(world, layout, tmp_path):
    check(world, layout, tmp_path, "SFT", {"messages": chat}, {"assistant_only_loss": True})


@slow
@pytest.mark.parametrize(
    ("options", "more", "tolerance"),
    [
        ({"packing": True, "max_length": 32}, None, 1e-3),
        ({"padding_free": True, "max_length": None}, None, 1e-3),
        ({}, with_lora, 1e-3),
        ({"max_length": 2, "per_device_train_batch_size": 1}, None, 1e-3),
        ({"bf16": None, "optim": "sgd"}, with_lora, 5e-2),
    ],
    ids=["packing", "padding-free", "lora", "an empty rank", "bfloat16"],
)
@layouts("cp2", "tp2")
@on_ranks(2, paths=PATHS)
def test_sft_with(world, layout, tmp_path, options, more, tolerance):
    # In bfloat16 a near tie may change which token is the likeliest.
    ignored = ("mean_token_accuracy", "eval_mean_token_accuracy") if "bf16" in options else ()
    how = {"tolerance": tolerance, "ignored": ignored}
    check(world, layout, tmp_path, "SFT", {"messages": chat}, options, more, **how)


@slow
@layouts("tp2")
@on_ranks(2, paths=("staged",))
def test_sft_under_torch_compile(world, layout, tmp_path):
    """Dynamo refuses the checkpointed blocks, so they run eagerly between graphs."""
    options = {"torch_compile_backend": "aot_eager", "eval_strategy": "no", "max_steps": 2}
    check(world, layout, tmp_path, "SFT", {"messages": chat}, options)


@slow
@pytest.mark.parametrize(
    ("layout", "more"),
    [
        (Layout("dp2 cp2"), None),
        (Layout("dp2 tp2"), with_lora),
        (Layout("cp2 tp2"), None),
        (Layout("dp2 cp2", "dp cp"), with_lora),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
@on_ranks(4, paths=PATHS)
def test_sft_on_four_ranks(world, layout, tmp_path, more):
    check(world, layout, tmp_path, "SFT", {"messages": chat}, (), more)


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"precompute_ref_log_probs": True}, with_reference),
        pytest.param({}, None, marks=slow),
        pytest.param({}, with_reference, marks=slow),
        pytest.param({"precompute_ref_log_probs": True}, with_lora, marks=slow),
    ],
    ids=["precomputed", "unsplit reference", "split reference", "lora"],
)
@layouts("tp2", slow=["cp2"])
@on_ranks(2, paths=PATHS)
def test_dpo(world, layout, tmp_path, options, more):
    ties = (
        "rewards/accuracies",
        "eval_rewards/accuracies",
    )  # at first all rewards are rounding errors
    check(world, layout, tmp_path, "DPO", PREFERENCES, options, more, ignored=ties)


@slow
@layouts("dp2 tp2")
@on_ranks(4, paths=PATHS)
def test_dpo_with_replicas(world, layout, tmp_path):
    options, ties = {"precompute_ref_log_probs": True}, ("rewards/accuracies",)
    check(world, layout, tmp_path, "DPO", PREFERENCES, options, ignored=ties)


@slow
@pytest.mark.parametrize("more", [None, with_lora], ids=["full", "lora"])
@layouts("cp2", "tp2")
@on_ranks(2, paths=PATHS)
def test_a_reward_model(world, layout, tmp_path, more):
    check(world, layout, tmp_path, "Reward", PREFERENCES, (), more, "ForSequenceClassification")


def reward(completion_ids, **_):
    """Only the first rank of a mesh is right, as if the others had asked another judge."""
    noise = dist.get_rank() % 2 * torch.arange(len(completion_ids))
    return (torch.tensor([sum(each) % 7 for each in completion_ids]) + noise).tolist()


@pytest.mark.parametrize("adapts", [False, pytest.param(True, marks=slow)], ids=["full", "lora"])
@layouts("cp2", slow=["tp2"])
@on_ranks(2, paths=PATHS)
def test_grpo(world, layout, tmp_path, adapts):
    def more(_):
        return {"reward_funcs": reward, "peft_config": lora() if adapts else None}

    options = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
    check(world, layout, tmp_path, "GRPO", {"prompt": lambda x, _: x}, options, more)


@slow
@layouts("dp2 tp2")
@on_ranks(4, paths=PATHS)
def test_grpo_with_replicas(world, layout, tmp_path):
    """Replicas sample apart, so they decode greedily here, and a reward goes by the row."""

    def by_row(completion_ids, **_):
        return [float(at % 2 * (1 + sum(each) % 3)) for at, each in enumerate(completion_ids)]

    options = {"num_generations": 2, "max_completion_length": 5, "top_k": 1}
    options |= {"gradient_accumulation_steps": 1}
    check(
        world,
        layout,
        tmp_path,
        "GRPO",
        {"prompt": lambda x, _: x},
        options,
        lambda _: {"reward_funcs": by_row},
    )


@layouts("cp2", slow=["tp2"])
@on_ranks(2, paths=("staged",))
def test_each_rank_does_its_share_of_the_fused_head(world, layout, tmp_path):
    def arithmetic(model):
        options = {"max_steps": 1, "save_strategy": "no", "bf16": False}
        args = trl.SFTConfig(**arguments(world, tmp_path, **options))
        data = dataset(4, text=lambda *_: words(range(4, 35)))
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer())
        with Arithmetic() as count:
            trainer.train()
        return count.total

    def mostly_head():
        return llama(vocab_size=4000, num_hidden_layers=1)

    with launched(world, is_alone=True):
        unsplit = arithmetic(mostly_head())
    with launched(world):
        assert 0.45 * unsplit < arithmetic(layout.split(world, mostly_head())) < 0.55 * unsplit


@on_ranks(2, paths=("staged",))
def test_a_head_that_fsdp_shards_alone_is_refused(world, tmp_path):
    with launched(world):
        model = Layout("cp2").split(world, llama(tie_word_embeddings=False))
        fully_shard(model.lm_head, mesh=world.mesh)
        args = trl.SFTConfig(**arguments(world, tmp_path, bf16=False))
        data = dataset(4, messages=chat)
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer())
        with pytest.raises(ValueError, match="shard the blocks and the model, not the head"):
            trainer.train()


@on_ranks(2, paths=("staged",))
def test_a_copy_of_a_weight_that_fsdp_shards_is_refused(world, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"])
    with launched(world):
        model = Layout("cp2", "cp").split(world, llama())
        args = trl.SFTConfig(**arguments(world, tmp_path, bf16=False))
        data = {"train_dataset": dataset(4, messages=chat), "processing_class": tokenizer()}
        with pytest.raises(ValueError, match="call fully_shard last"):
            trl.SFTTrainer(model, args, peft_config=config, **data).train()
