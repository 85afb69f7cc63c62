"""What Inductor saves unasked. An eager peer shows that the wire is unchanged."""

import functools
import math
import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import linear, relu, silu
from torch.testing import assert_close

from fused_gather import gather_unpad, reduce_scatter_unpad
from tests.support.compiling import one_graph_after
from tests.support.errors import assert_says, error_of
from tests.support.world import on_ranks

WIDTH = 64


class Region(torch.nn.Module):
    def __init__(self, hidden, kind):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(WIDTH, hidden), torch.nn.Linear(WIDTH, hidden, False)
        self.down, self.kind = torch.nn.Linear(hidden, WIDTH), kind

    def forward(self, shard, size):
        with torch.autocast(shard.device.type, torch.bfloat16, enabled=self.kind == "autocast"):
            x = gather_unpad(shard * 2, 1, size)
            y = self.down(silu(self.gate(x)) * self.up(x))
            return reduce_scatter_unpad(y + x if self.kind == "residual" else y, 1)


def copied_widths(function):
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    events = [(event.name.removeprefix("fused_gather::"), event) for event in profile.events()]
    packed = [event.input_shapes[0][-1] for name, event in events if name.startswith("_pack")]
    return packed + [event.concrete_inputs[1][-1] for name, event in events if name == "_unpack"]


@pytest.mark.parametrize(
    ("kind", "batch", "hidden", "widths"),
    [
        pytest.param("plain", 3, 8, {8}, marks=pytest.mark.core),
        pytest.param("plain", 1, 8, set(), marks=pytest.mark.slow),
        pytest.param("autocast", 3, 8, {8}, marks=pytest.mark.slow),
        pytest.param("checkpoint", 3, 8, {8}, marks=pytest.mark.slow),
        pytest.param("residual", 3, 8, {WIDTH}, marks=pytest.mark.slow),
        pytest.param("wide", 3, 128, {WIDTH}, marks=pytest.mark.slow),
        pytest.param("misaligned", 3, 7, {WIDTH}, marks=pytest.mark.slow),
    ],
)
@on_ranks(3, paths=("staged", "cuda"))
def test_a_training_step(world, kind, batch, hidden, widths):
    region = Region(hidden, kind).to(world.device)

    def checkpointed(*arguments):
        return torch.utils.checkpoint.checkpoint(region, *arguments, use_reentrant=False)

    eager = checkpointed if kind == "checkpoint" else region
    compiled = eager if world.rank == 1 else torch.compile(eager, fullgraph=True, dynamic=True)

    def step(function, size):
        shard = world.shard(world.data(batch, size, WIDTH), 1).contiguous().clone().requires_grad_()
        result = function(shard, size)
        return result, *torch.autograd.grad(result.square().sum(), [shard, *region.parameters()])

    tolerance = 0.02 if kind == "autocast" else 1e-5
    for index, size in enumerate((100, 17, 30)):
        with one_graph_after(index):
            for ours, theirs in zip(step(compiled, size), step(eager, size), strict=True):
                assert_close(ours, theirs, atol=tolerance * theirs.abs().max().item(), rtol=0)
    copied = set(copied_widths(lambda: step(compiled, 17)))
    assert world.rank == 1 or copied == widths, copied


@on_ranks(2, paths=("staged", "cuda"))
def test_only_the_collectives_own_buffers_are_full_width(world):
    up, down, seen = world.data(8, WIDTH), world.data(WIDTH, 8), []

    def function(shard):
        return reduce_scatter_unpad(linear(relu(linear(gather_unpad(shard, 1, 101), up)), down), 1)

    shard = world.shard(world.data(4, 101, WIDTH), 1).contiguous()
    with config.patch(joint_custom_pre_pass=seen.append):
        result, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), shard)
    assert_close(result, function(shard), atol=1e-3, rtol=1e-3)
    assert len(seen) == 1  # the user's own pass
    shapes = re.findall(r"_unpack\.default\(.*?\[(4, 101, \d+)\]", code)
    assert [math.prod(map(int, shape.split(","))) for shape in shapes] == [4 * 101 * 8]
    # The ledger is told the whole's shape, which no buffer has.
    assert f"(4, 101, {WIDTH})" not in re.sub(r".*_enter_call.*", "", code)


@pytest.mark.slow
@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_at_symbolic_widths(world):
    def function(shard, size, up, down):
        return reduce_scatter_unpad((gather_unpad(shard, 1, size) @ up).relu() @ down, 1)

    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    for step, (size, wide, narrow) in enumerate(
        [(101, WIDTH, 8), (40, 2 * WIDTH, 12), (41, 66, 7)]
    ):
        shard = world.shard(world.data(3, size, wide), 1).contiguous()
        inputs = shard, size, world.data(wide, narrow), world.data(narrow, wide)
        with one_graph_after(step == 1):
            assert_close(compiled(*inputs), function(*inputs), atol=1e-3, rtol=1e-3)
        copied = copied_widths(functools.partial(compiled, *inputs))
        assert copied == [wide if step == 2 else narrow] * 2  # rows of 7 floats are misaligned


@on_ranks(2, paths=("staged", "cuda"))
def test_a_shard_is_made_in_its_slot(world):
    def function(shard, size):
        return gather_unpad(shard.sin(), 1, size)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for index, size in enumerate((11, 16)):
        full = world.data(3, size, 7)
        shard = world.shard(full, 1).contiguous()
        if index == 0:
            _, (code,) = run_and_get_code(compiled, shard, size)
            assert "_pad_shard.default(" not in code
        with one_graph_after(index):
            assert_close(compiled(shard, size), full.sin())
    for size in (13, 19):  # the shard is too long, and too short
        assert_says(error_of(compiled, shard, size), "holds 8 rows along dim 1")
