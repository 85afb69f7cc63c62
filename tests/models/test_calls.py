"""Each call in a split model's code does what it did unsplit: functions, writes and hooks."""

import copy
import functools
import gc
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.comptime import comptime
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.testing import assert_close
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import (
    Block,
    assert_near,
    both,
    check_step,
    each_call,
    logged_gathers,
    plan_for,
    text,
    tiny,
)
from tests.support.errors import assert_says, error_of
from tests.support.models import whole
from tests.support.world import on_ranks

slow, core = pytest.mark.slow, pytest.mark.core
PATHS = "staged", "cuda"
each_mode = pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])


def run_as(model, compiled, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=fullgraph) if compiled else model


def _other_bias(block, x):
    return F.linear(x, block.q.weight, block.k.bias) + block.q(x) * block.k(x)


def _twice(block, x):
    return block.q(x).mul_(2) + block.q(x)


def _after_a_write(block, x):
    x.mul_(2)
    return block.q(x) + block.k(x)


class Projections(nn.Module):
    def __init__(self, project):
        super().__init__()
        self.q, self.k, self.project = nn.Linear(4, 5), nn.Linear(4, 5), project
        self.out = nn.Linear(5, 4)

    def forward(self, x):
        return self.out(self.project(self, x))


class Residual(nn.Sequential):
    def forward(self, x):
        x = self[1](self[0](x).relu())
        return self[2](x) + x


@core
@each_mode
@on_ranks(2, paths=PATHS)
def test_products_that_are_gathered_together(world, compiled):
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2.out": RowwiseParallel()}
    plan["2.[qk]"] = ColwiseParallel(output_layouts=Replicate())
    for project in (_other_bias, _twice, _after_a_write):
        base = Residual(nn.Linear(4, 5), nn.Linear(5, 4), Projections(project))
        model, unsharded = both(world, tensor_parallel, base, plan)
        check_step(run_as(model, compiled), unsharded, {"x": world.data(2, 7, 4)})


@torch.library.custom_op("fused_gather_tests::linear", mutates_args=())
def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.flip(1) * weight[0]


linear.register_fake(lambda x, _: torch.empty_like(x))


def _shorter_index(_, x):
    index = torch.arange(14, device=x.device).view(2, 7) % 4
    return x + x.log_softmax(-1).gather(-1, index[:, 1:, None]).cumsum(1)[:, -1:]


def _with_nan(_, x):
    is_last = torch.arange(7, device=x.device)[:, None] == 6
    return x + x.detach().masked_fill(is_last, torch.nan).amax(1, True).isnan()


def _through_data(_, x):
    h = x * 1
    h.data = h.data.sign()
    return h


def _hook_on_a_mean(_, x):
    mean = x.mean(1)
    mean.register_hook(lambda grad: grad * 3)
    return x * mean[:, None]


def _hook_on_a_shard(_, x):
    h = x.sin()
    h.register_hook(lambda grad: grad.cumsum(1))
    return h * h


def _windows(_, x):
    return x + x.as_strided((2, 5, 3, 4), (28, 4, 4, 1)).sum((1, 2))[:, None]


def _shifted(_, x):
    h = x * 1
    h[:, 1:] += x[:, :-1]
    return h if torch.compiler.is_compiling() else h.unsqueeze_(0)[0]


def _by_keyword(block, x):
    return F.linear(input=x, weight=block.up.weight, bias=block.up.bias)[..., :4]


def _in_a_named_tuple(_, x):
    return x + torch.dstack(x.detach().max(-1, keepdim=True)).sum(-1, keepdim=True)


def _in_place_by_option(_, x):
    h = x * 1
    F.dropout1d(h, 1.0, True, True)
    return h + x.sin()


LINES = [
    *(_by_keyword, _in_a_named_tuple, _in_place_by_option),
    *(_shorter_index, _with_nan, _through_data, _hook_on_a_mean, _hook_on_a_shard, _windows),
    *(_shifted, lambda block, x: x + linear(x.detach(), block.up.weight.detach())),
]


def two_blocks(line):
    """Under `tensor_parallel` the sequence is split from the second on."""
    return nn.Sequential(Block(), Block(line))


@core
@each_call
@each_mode
@on_ranks(2, paths=PATHS)
def test_lines_of_a_block(world, call, compiled):
    for line in LINES:
        model, unsharded = both(world, call, two_blocks(line), *plan_for(call))
        run = run_as(model, compiled, line is not _through_data)  # as unsplit, a graph break
        try:
            check_step(run, unsharded, {"input": world.data(2, 7, 4)})
        except Exception as error:
            raise AssertionError(line.__name__) from error


@each_call
@on_ranks(2, paths=PATHS)
def test_a_value_that_the_model_reads(world, call):
    base = two_blocks(lambda _, x: x * x.mean().item() * (x.max() > 0).item() + len(x.tolist()))
    check_step(*both(world, call, base, *plan_for(call)), {"input": world.data(2, 8, 4)})


class Keeps(nn.Sequential):
    def forward(self, x):
        first = x * 1
        return super().forward(first) + first


class InPlace(Block):
    def forward(self, x):
        x += self.down(self.up(self.extra(self, x)).tanh())
        return x


@core
@each_mode
@on_ranks(2, paths=PATHS)
def test_a_block_that_writes_to_its_input(world, compiled):
    x = world.data(2, 7, 4)
    base = Keeps(*[InPlace(lambda _, x: x.clone()) for _ in range(2)])
    model, unsharded = both(world, context_parallel, base)
    check_step(run_as(model, compiled), unsharded, {"x": x})
    with torch.inference_mode():
        assert_close(model(x), unsharded(x))

    model, unsharded = both(world, context_parallel, Keeps(InPlace()))
    for each in (run_as(model, compiled), unsharded):  # `up` has saved what the block overwrites
        message = error_of(lambda m=each: m(x).sum().backward(), kind=RuntimeError)
        assert_says(message, "modified by an inplace operation")


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.data_ptr()  # as Triton's launcher does
        return x.clone()


@core
@each_call
@on_ranks(2, paths=PATHS)
def test_a_kernel_that_reads_memory_gets_no_shard(world, call):
    model, _ = both(world, call, two_blocks(lambda _, x: Kernel.apply(x)), *plan_for(call))
    message = error_of(model, world.data(2, 7, 4), kind=NotImplementedError)
    assert_says(message, "[2, 7, 4]", "custom_op")


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        result = x.exp_() if in_place else x.exp()
        ctx.mark_dirty(*[x] * in_place)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.saved_tensors[0]).flip(1), None


def _function_after_a_write(_, x):
    h = x * 1
    view = h.transpose(0, 1)
    h.sin_()
    return Exp.apply(view, False).transpose(0, 1) + Exp.apply(h.cos(), True)


@core
@each_call
@on_ranks(2, paths=PATHS)
def test_an_autograd_function_sees_the_whole(world, call):
    base = two_blocks(_function_after_a_write)
    check_step(*both(world, call, base, *plan_for(call)), {"input": world.data(2, 7, 4)})


@each_call
@on_ranks(2, paths=PATHS)
def test_a_module_s_backward_hooks(world, call):
    models = both(world, call, two_blocks(lambda _, x: x), *plan_for(call))
    for each in models:
        each[1].up.register_full_backward_hook(lambda _, grads, __: (grads[0].cumsum(1),))
        each[1].down.register_full_backward_pre_hook(lambda _, grads: (grads[0].flip(1),))
    check_step(*models, {"input": world.data(2, 7, 4)})


@core
@each_call
@on_ranks(2, paths=PATHS)
def test_a_compiled_function_within_an_eager_model(world, call):
    compiled = torch.compile(lambda x: x.sin() * 2, backend="aot_eager", fullgraph=True)
    base = two_blocks(lambda _, x: compiled(x * 3) + x)
    model, unsharded = both(world, call, base, *plan_for(call))
    for _ in range(2):
        check_step(model, unsharded, {"input": world.data(2, 7, 4)})


@slow
@each_call
@on_ranks(2, paths=("staged",))
def test_longformer(world, call):
    base = tiny("longformer", (4, 4), "ForMaskedLM", attention_window=4, num_hidden_layers=1)
    layer = "longformer.encoder.layer.*"
    plan = {f"{layer}.attention.self.[qkv]*": ColwiseParallel()}
    plan |= {f"{layer}.attention.output.dense": RowwiseParallel()}
    models = both(world, call, base, *[plan] * (call is tensor_parallel))
    for batch in (1, 2):
        check_step(*models, text(batch, 13))


@pytest.mark.slow
@each_call
@on_ranks(2, paths=("staged",))
def test_new_lengths_keep_no_memory(world, call):
    model, _ = both(world, call, two_blocks(lambda _, x: x.mT.mT.relu()), *plan_for(call))
    kept = []
    tracemalloc.start()
    with logged_gathers() as log:
        # Python allocates no integer up to 256, and the first lengths fill the small caches.
        for lengths in (range(300, 450), range(450, 525), range(525, 600)):
            for length in lengths:
                model(torch.ones(1, length, 4)).sum().backward()
            gc.collect()
            kept.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    # A leak shows in both runs of lengths, and a table that grows once in only one.
    assert min(kept[1] - kept[0], kept[2] - kept[1]) < 75 * 200 and not log, (kept, log)


@each_call
@on_ranks(2, paths=("staged",))
def test_a_step_leaves_no_tensor_to_the_garbage_collector(world, call):
    model, _ = both(world, call, tiny("llama", (9, 3)))
    model(**text(2, 7))
    while gc.collect():  # what earlier tests traced goes in several rounds
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        model(**text(2, 7), output_hidden_states=True).loss.backward()
        gc.collect()
        left = [each.shape for each in gc.garbage if isinstance(each, torch.Tensor)]
        assert not left, left
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@each_call
@on_ranks(2, paths=PATHS)
def test_copies_of_what_a_hook_sees(world, call):
    seen = []
    for each in both(world, call, two_blocks(lambda _, x: x), *plan_for(call)):
        each[1].down.register_forward_hook(lambda *args: seen.append(args[2]))
        with torch.no_grad():
            each(world.data(2, 7, 4))
    ours, theirs = seen
    assert isinstance(ours, DTensor) and ours.to_local().size(1) == [4, 3][world.rank]
    for same in (ours, copy.deepcopy(ours), ours.detach().clone(), ours.cpu().to(world.device)):
        assert_near(whole(same), theirs)
    if world.rank == 0:
        assert "Shard(dim=1)" in repr(ours)


@each_call
@on_ranks(2, paths=PATHS)
def test_a_selective_checkpoint(world, call):
    model, unsharded = both(world, call, tiny("llama", (9, 3), use_cache=False))
    saved = [torch.ops.aten.mm.default, torch.ops.aten.empty_strided.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    check_step(model.train(), unsharded, text(2, 11, world.device))


_traces = []


def _count_trace(_):
    _traces.append(None)


@slow
@core
@each_call
@on_ranks(2, paths=("staged",))
def test_a_graph_break_is_not_traced_again_for_each_enclosing_module(world, call):
    traces = []

    def line(_, x):
        comptime(_count_trace)
        torch._dynamo.graph_break()
        return x

    for depth in (1, 4):
        base = Block(line)
        for _ in range(depth):
            base = nn.Sequential(base)
        plan = plan_for(call, ".".join("0" * depth))
        model, unsharded = both(world, call, base, *plan)
        _traces.clear()
        check_step(run_as(model, True, False), unsharded, {"input": world.data(2, 7, 4)})
        traces.append(len(_traces))
    assert 0 < traces[1] <= traces[0] + 1, traces
