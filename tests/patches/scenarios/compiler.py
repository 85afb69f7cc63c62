import copy
import os
import pickle
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import sympy
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor import comm_analysis, scheduler
from torch._inductor.fx_passes import node_runtime_estimation
from torch._inductor.sizevars import SizeVarAllocator
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy.functions import FloorDiv
from torch.utils._triton import has_triton_package

import fused_gather
from fused_gather import _patches, gather_batch, gather_unpad, take_shard
from tests import stand_in
from tests.support import pipelines
from tests.support.compiling import Recorder, calls, last_graph, stop_at
from tests.support.gpu_codegen import compile_as_on_a_gpu
from tests.support.transports import profiled_names


def rank_without_rows(world):
    """Both ranks make a pass that needs no leaf, so that neither waits for the other."""
    weight = torch.ones(3, requires_grad=True)
    loss = (gather_batch(torch.ones(1 - world.rank, 3, requires_grad=True)) * weight).sum()
    names = profiled_names(lambda: torch.autograd.grad(loss, weight))
    assert "fused_gather::_reduce_scatter" in names


rank_without_rows.num_ranks = 2


def other_replay(world):
    """Both graphs send the same number of bytes."""

    def call(x):
        if not stand_in.is_active():
            return gather_unpad(x, 0, 8, group)
        # What Inductor's code does. Its gloo waits for the GPU, and so cannot be captured.
        entry = "gather", [8], 0, x.dtype, False, group.group_name, False, []
        return torch.ops.fused_gather._enter_call(*entry)

    def replay(graph, times):
        for _ in range(times):
            graph.replay()

    group, graphs = dist.new_group(), [torch.cuda.CUDAGraph() for _ in range(2)]
    shards = [torch.ones(4, device="cuda", dtype=each) for each in (torch.half, torch.bfloat16)]
    call(shards[0])
    for graph, shard in zip(graphs, shards, strict=True):
        with torch.cuda.graph(graph):
            call(shard)
    replay(graphs[1], 300)
    graphs[world.rank].replay()
    with pytest.raises(ValueError, match=r"rank 0: a replay .* float16.*\n.*rank 1: .* bfloat16"):
        replay(graphs[0], 255)
    graphs.clear()  # NCCL's group cannot end before them
    del graph
    dist.destroy_process_group(group)


other_replay.num_ranks = "2 on the stand-in"


def _twice(x):
    return gather_unpad(x + 1, 0, 8) * gather_unpad(x + 1, 0, 8)


def equal_inputs(world):
    recorder = Recorder()
    torch.compile(_twice, backend=recorder)(world.data(4, 4).requires_grad_())
    assert len(calls(recorder.forward[0], "all_gather")) == 2
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        graph = last_graph(_twice, world.data(4, 4))
    assert len(calls(graph, "all_gather")) == 2


@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def frozen_weights(world):
    class Module(torch.nn.Linear):
        def forward(self, x):
            return gather_unpad(self.weight, 0, 8) * x

    graph = last_graph(Module(4, 4), world.data(8, 4))
    assert len(calls(graph, "all_gather")) == 1


def backward_collective(world):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * gather_unpad(ctx.saved_tensors[0].sum(0), 0, 8).sum()

    recorder = Recorder()
    torch.compile(lambda x: Function.apply(x), backend=recorder)(world.data(9, 4).requires_grad_())
    assert not calls(recorder.forward[0], "all_gather")


def pipeline_order(world):
    def function(x, y, weight):
        return gather_unpad(x, 0, 7) @ weight, gather_unpad(y, 0, 7)

    inputs = world.data(3, 8), world.data(3, 8), world.data(8, 8)
    with pipelines.running_on(world):
        nodes = stop_at("_pre_fusion_custom_pass", function, *inputs, options=pipelines.ASYNC_TP)
    first, second = (
        next(node for node in nodes if name in str(getattr(node.node, "op_overload", "")))
        for name in ("_pipelined_gather_matmul", "all_gather_into_tensor")
    )
    assert first.get_name() in second.ancestors


def cached_transport(world):
    def is_hit(check):
        os.environ["FUSED_GATHER_CHECK"] = check
        torch.compiler.reset()
        before = counters["aot_autograd"]["autograd_cache_hit"]
        torch.compile(lambda x: gather_unpad(x, 0, 8))(world.data(4, 4))
        return counters["aot_autograd"]["autograd_cache_hit"] > before

    assert [is_hit(check) for check in "001"] == [False, True, False]


def exported_squeeze(world):
    class Module(torch.nn.Module):
        def forward(self, x):
            return take_shard(x, 0).squeeze(0)

    with pytest.raises(Exception, match="cannot squeeze"):
        torch.export.export(Module(), (world.data(9),), dynamic_shapes=[[torch.export.Dim.DYNAMIC]])


def narrow_copies(world):
    inputs = world.data(2, 50, 64), world.data(64, 8)
    graph = last_graph(lambda x, weight: gather_unpad(x, 1, 101) @ weight, *inputs)
    assert [node.meta["val"].size(-1) for node in calls(graph, "_unpack")] == [8]


def many_graphs(world):
    compiled = torch.compile(
        lambda x: take_shard(x, 0), backend="eager", dynamic=False, fullgraph=True
    )
    for length in range(1, 13):
        compiled(world.data(length))


def gpu_loops(world):
    if not has_triton_package():
        pytest.skip("needs triton")
    compiled = compile_as_on_a_gpu(lambda x: torch.rms_norm(take_shard(x, 1), [64]))
    compiled(world.data(3, 11, 64).requires_grad_())


def multiple_of_a_shard(world):
    _patches.apply_for("compile")
    size = sympy.Symbol("s", integer=True)
    is_multiple = SizeVarAllocator().statically_known_multiple_of
    rows = size - 7 * FloorDiv(size + 7, 8)
    assert is_multiple(4096 * rows, rows)
    assert not is_multiple(4096 * rows + 1, rows) and not is_multiple(3 * rows, 2 * rows)


# These need a GPU to go on, so each ends where torch is about to run our op.
_never = mock.Mock(side_effect=AssertionError("torch would now run it on a dummy input"))


def _started_node(world):
    op = torch.ops.fused_gather._all_gather.started
    traced = make_fx(lambda x: op(x, 0, 7, [], "sum", False, world.name), tracing_mode="fake")
    _patches.apply_for("own_collective")
    return calls(traced(world.data(3, 4)).graph, "_all_gather")[0]


def estimate_on_graph(world):
    node = _started_node(world)
    with (
        mock.patch("torch.distributed.distributed_c10d._resolve_process_group"),
        mock.patch("torch.distributed.distributed_c10d._get_group_size_by_name", lambda _: 2),
        mock.patch("torch.distributed.distributed_c10d.get_backend"),
        mock.patch.object(comm_analysis, "estimate_nccl_collective_runtime_impl"),
        mock.patch("torch.distributed._time_estimator", _never),
    ):
        comm_analysis.estimate_nccl_collective_runtime_from_fx_node(node)


def estimate_by_benchmark(world):
    node = _started_node(world)
    with (
        mock.patch.object(node_runtime_estimation, "can_benchmark_collective"),
        mock.patch.object(
            node_runtime_estimation, "_benchmark_collective_with_cuda_events_impl", _never
        ),
    ):
        node_runtime_estimation.benchmark_collective_with_cuda_events(node)


def estimate_in_scheduler(world):
    op = _started_node(world).target
    kernel = mock.Mock(
        op_overload=op, python_kernel_name=f"torch.ops.{op}", constant_args=[world.name]
    )
    with (
        mock.patch.object(
            comm_analysis, "_get_collective_group_name", lambda _: world.name, create=True
        ),
        mock.patch.object(comm_analysis, "snode_args_kwargs", lambda _: ((), {})),
        mock.patch("torch.distributed._time_estimator", _never),
    ):
        scheduler.estimate_nccl_collective_runtime_nccl_estimator(SimpleNamespace(node=kernel))


def pickled_result(world):
    result = fused_gather.gather_unpad(world.data(2), 0, 5, async_op=True)
    pickle.dumps(result)
    assert result.completed


def negative_view(world):
    result = fused_gather.reduce_scatter_unpad(world.data(4), 0, async_op=True)
    result.wait().fill_(3)
    torch.testing.assert_close(torch._neg_view(result) + 0, torch.full([2], -3.0))


def unused_output(world):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(4, 4)))

        def forward(self, x, labels):
            logits = self.blocks(x)
            return logits.to_local().sum(), logits

    model = fused_gather.context_parallel(Model(), world.mesh)
    loss, _ = torch.compile(model, backend="aot_eager", fullgraph=True)(
        world.data(1, 5, 4), labels=1
    )
    loss.backward()
    assert model.blocks[0][0].bias.grad.tolist() == [2.0] * 4


def random_float(world):
    class Block(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x) * random.uniform(1, 2)

    plain = torch.nn.Sequential(Block(torch.nn.Linear(4, 4)))
    model, x = fused_gather.context_parallel(copy.deepcopy(plain), world.mesh), world.data(1, 5, 4)
    model[0].compile(fullgraph=True)
    results = []
    with torch.no_grad():
        for each in (model, model, plain):  # tracing draws too
            random.seed(0)
            results.append(each(x))
    torch.testing.assert_close(*results[1:])


random_float.num_ranks = 2
