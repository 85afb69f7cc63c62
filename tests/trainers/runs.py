"""Runs a trainer on split models, and in one process on the model as it is."""

import contextlib
import functools
import os
import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import VOCABULARY, assert_near, tiny
from tests.support.models import whole

PATHS = "staged", "cuda"
_TIMES = "runtime", "per_second", "_time", "step_time"


@dataclass(frozen=True)
class Layout:
    """The dims of the mesh, as "dp2 cp2", and those over which FSDP2 shards."""

    dims: str
    sharded: str = ""

    def __str__(self):
        return f"{self.dims}{' fsdp ' * bool(self.sharded)}{self.sharded}".replace(" ", "-")

    @property
    def sizes(self):
        return {each[:2]: int(each[2:]) for each in self.dims.split()}

    @property
    def replicas(self):
        return self.sizes.get("dp", 1)

    def split(self, world, model):
        mesh = _mesh(world.device, self.dims)
        model = model.to(world.device)
        for name, call in [("cp", context_parallel), ("tp", tensor_parallel)]:
            if name in self.sizes:
                call(model, mesh[name])
        if self.sharded:
            for each in (*model.model.layers, model):
                fully_shard(each, mesh=mesh[tuple(self.sharded.split())])
        return model


@functools.cache
def _mesh(device, dims):
    sizes = Layout(dims).sizes
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def layouts(*quick, slow=()):
    found = [(x, ()) for x in quick] + [(x, pytest.mark.slow) for x in slow]
    found = [(Layout(*x.split(", ")), marks) for x, marks in found]
    return pytest.mark.parametrize(
        "layout", [pytest.param(x, id=str(x), marks=m) for x, m in found]
    )


@contextlib.contextmanager
def launched(world, is_alone=False):
    """With what torchrun tells a rank, or as a process of its own."""
    from accelerate.state import AcceleratorState, GradientState

    local = torch.cuda.current_device() if world.device == "cuda" else world.rank
    told = {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_RANK": local}
    told |= {"LOCAL_WORLD_SIZE": world.size, "MASTER_ADDR": "127.0.0.1"}
    told = {} if is_alone else {key: str(value) for key, value in told.items()}
    told |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    with mock.patch.dict(os.environ, told):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def in_one_process(world, run):
    """The first rank's result, on all ranks."""
    found = [None]
    if world.rank == 0:
        with launched(world, is_alone=True):
            found = [run()]
    dist.broadcast_object_list(found)
    return found[0]


def llama(head="ForCausalLM", **options):
    return tiny("llama", (3, 1), head, **{"tie_word_embeddings": True} | options)


def arguments(world, folder, **options):
    """Adam's large epsilon keeps it from amplifying rounding errors."""
    return {
        **{"output_dir": str(folder), "use_cpu": world.device == "cpu", "report_to": []},
        **{"max_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "adam_epsilon": 1e-3},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"per_device_eval_batch_size": 2, "disable_tqdm": True, "dataloader_pin_memory": False},
        **options,
    }


def token_rows(count, seed=0):
    draw = random.Random(seed)
    return [
        [draw.randrange(4, VOCABULARY) for _ in range(draw.randrange(3, 12))] for _ in range(count)
    ]


def words(tokens):
    return " ".join(f"w{each}" for each in tokens)


def tokenizer():
    import tokenizers
    import transformers

    names = ["<pad>", "</s>", "user", "assistant", *(f"w{x}" for x in range(4, VOCABULARY))]
    model = tokenizers.models.WordLevel({name: at for at, name in enumerate(names)}, "w4")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }} </s> {% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", chat_template=template
    )


def outcome(trainer):
    """What it logged, but for times, and its weights."""
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(_TIMES)}
        for entry in trainer.state.log_history
    ]
    state = trainer.model.state_dict()
    return logs, {name: whole(value).detach().float().cpu() for name, value in state.items()}


def assert_same(actual, expected, tolerance=1e-3, ignored=()):
    assert len(actual[0]) == len(expected[0]) > 0 and actual[1].keys() == expected[1].keys()
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        ours, theirs = (
            {x: y for x, y in z.items() if not x.startswith(ignored)} for z in (ours, theirs)
        )
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10, nan_ok=True), (
            ours,
            theirs,
        )
    for name, value in expected[1].items():
        assert_near(actual[1][name], value, name, tolerance)


def compare(world, layout, run, **options):
    """`run(split, replicas)` trains, with that many replicas' rows in a batch."""
    expected = in_one_process(world, lambda: outcome(run(lambda x: x, layout.replicas)))
    with launched(world):
        trainer = run(functools.partial(layout.split, world), 1)
        assert_same(outcome(trainer), expected, **options)
    return trainer
