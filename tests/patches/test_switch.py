"""enable() and disable()."""

import contextlib
import functools
import inspect
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._dynamo.guards import GuardBuilder
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed.tensor import Shard, _api
from torch.testing import assert_close

import fused_gather
from fused_gather import _patches
from tests.support.compiling import last_graph
from tests.support.world import on_ranks

pytestmark = pytest.mark.core


def snapshot():
    """Every target, read without the help of the patch itself."""

    def state(change):
        if not hasattr(change.owner, change.name):
            return None
        held = getattr(change.owner, change.name)
        return dict(held) if isinstance(held, dict) else (held, getattr(held, "__code__", None))

    return [state(patch.change) for patch in _patches.PATCHES if patch.is_needed]


@pytest.fixture(autouse=True)
def starts_and_ends_disabled():
    fused_gather.disable()
    yield
    fused_gather.disable()


def test_both_are_idempotent_and_disable_restores_torch_exactly():
    stock = snapshot()
    fused_gather.enable()
    patched = snapshot()
    fused_gather.enable()
    assert fused_gather.is_enabled() and snapshot() == patched != stock
    fused_gather.enable(exchange_sizes=True, keep_sharded=True)
    for _ in range(2):
        fused_gather.disable()
        assert not fused_gather.is_enabled() and snapshot() == stock


@on_ranks(2, paths=("staged",))
def test_disable_undoes_what_a_compiled_call_applied(world):
    stock, settings = snapshot(), config.save_config_portable()
    torch.compile(fused_gather.take_shard, backend="aot_eager")(world.data(7), 0)
    assert snapshot() != stock
    fused_gather.disable()
    assert snapshot() == stock and config.save_config_portable() == settings


def test_the_context_manager_restores_the_setting_before_it():
    forward = vars(_api._FromTorchTensor)["forward"]
    with fused_gather.enabled():
        with pytest.raises(KeyError), fused_gather.enabled(exchange_sizes=True):
            assert vars(_api._FromTorchTensor)["forward"] is not forward
            raise KeyError
        assert fused_gather.is_enabled() and vars(_api._FromTorchTensor)["forward"] is forward
    assert not fused_gather.is_enabled()


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("events", ["EPDU", "PEDU", "EPUD", "PEUED", "EPDEUD", "EPDEDU", "EPEDU"])
def test_beside_another_librarys_patch(events, wraps):
    """We Enable and Disable. It Patches, and Undoes that by putting back what it found."""
    name, heard = "local_shard_size_and_offset", []
    (ours,) = [patch.change for patch in _patches.PATCHES if patch.change.name == name]
    stock, found = vars(Shard)[name], None

    def wrapper_of(who, original):
        def wrapper(*args, **kwargs):
            heard.append(who)
            return original(*args, **kwargs)

        return wrapper

    with mock.patch.object(ours, "replacement", lambda f, *a: wrapper_of("ours", f)(*a)):
        for before, event in zip(" " + events, events, strict=False):
            if event == "P":
                found, function = vars(Shard)[name], getattr(Shard, name)
                theirs = wrapper_of("theirs", function)
                setattr(
                    Shard,
                    name,
                    staticmethod(functools.wraps(function)(theirs) if wraps else theirs),
                )
            elif event == "U":
                setattr(Shard, name, found)
                found = None
            else:
                (fused_gather.enable if event == "E" else fused_gather.disable)()
            heard.clear()
            assert Shard.local_shard_size_and_offset(7, 2, 1) == (3, 4)
            assert heard.count("theirs") == (found is not None)
            is_thrown_out = event == "U" and events.startswith("PE") and before == "E"
            assert heard.count("ours") == (fused_gather.is_enabled() and not is_thrown_out)
    fused_gather.disable()
    assert inspect.unwrap(getattr(Shard, name)) is inspect.unwrap(stock.__func__)
    setattr(Shard, name, stock)


@pytest.mark.parametrize("by_option", [False, True])
@on_ranks(2, paths=("staged",))
def test_a_users_own_passes_stay(world, by_option):
    class Own(CustomGraphPass):
        def __call__(self, graph):
            seen.append(graph)

        def uuid(self):
            return None

    seen, options = [], {"joint_custom_pre_pass": Own()}
    fused_gather.enable()
    with contextlib.nullcontext() if by_option else config.patch(options):
        inputs = world.data(2, 51 - world.rank, 64), world.data(64, 8)
        graph = last_graph(
            lambda x, weight: fused_gather.gather_unpad(x, 1, 101) @ weight,
            *inputs,
            options=options if by_option else None,
        )
        fused_gather.disable()
        assert config.joint_custom_pre_pass is (
            None if by_option else options["joint_custom_pre_pass"]
        )
    (unpack,) = graph.find_nodes(op="call_function", target=torch.ops.fused_gather._unpack.default)
    assert len(seen) == 1 and unpack.meta["val"].size(-1) == 8


@pytest.mark.parametrize("change", ["missing", "another signature"])
def test_an_unknown_torch_is_left_untouched(monkeypatch, change):
    if change == "missing":
        monkeypatch.delattr(GuardBuilder, "DTENSOR_SPEC_MATCH")
    else:
        monkeypatch.setattr(Shard, "_replicate_to_shard", lambda self, tensor: None)
    before = snapshot()
    with pytest.raises(RuntimeError, match=r"supports torch 2\.11 to 2\.16.*Nothing was changed"):
        fused_gather.enable()
    assert not fused_gather.is_enabled() and snapshot() == before


@on_ranks(2, paths=("staged",))
def test_a_patch_that_cannot_apply_costs_only_its_feature(world):
    def run():
        torch.compiler.reset()
        compiled = torch.compile(fused_gather.all_to_all_unpad, backend="aot_eager", fullgraph=True)
        whole = world.data(7, 3)
        assert_close(compiled(world.shard(whole, 0), 0, 7, 1), world.shard(whole, 1))

    def moved(target):
        fused_gather.disable()
        return mock.patch(target, lambda renamed: None)

    with moved("torch._inductor.scheduler.estimate_nccl_collective_runtime_nccl_estimator"):
        with pytest.warns(UserWarning, match="results stay right") as caught:
            run()
            run()
        assert sum("results stay right" in str(each.message) for each in caught) == 1
    with moved("torch._inductor.constant_folding.ConstantFolder._deduce_value"):
        run()
        with config.patch(freezing=True), pytest.raises(Exception, match="_deduce_value"):
            run()
    with moved("torch._inductor.comms.decide_global_ordering_of_comms"):
        fused_gather.enable()
        assert_close(world.distribute(world.data(7), Shard(0)).full_tensor(), world.data(7))
        with pytest.raises(Exception, match="decide_global_ordering_of_comms"):
            run()


def test_a_newer_torch_gets_one_warning():
    with mock.patch.object(_patches, "NEWEST_TORCH", (2, 10)), pytest.warns(UserWarning) as caught:
        for _ in range(2):
            with fused_gather.enabled():
                pass
    assert sum("make test TORCH=" in str(each.message) for each in caught) == 1


def long_sum(*pieces):
    joined = torch.cat(pieces)
    return joined.sum() + (1 if len(joined) > 1000 else -1)


def halves(x):
    rows = (len(x) + 1) // 2
    return x.new_ones(torch.sym_min(rows, len(x) - rows), 2).squeeze(0) * x.sum()


@pytest.mark.parametrize(
    ("function", "calls"),
    [(long_sum, [range(100, 134), range(2, 36)]), (halves, [[9], [3], [2], [8]])],
    ids=["long sum", "halves"],
)
def test_a_plain_program_gets_the_same_guards_and_results(function, calls):
    def run():
        torch.compiler.reset()
        guards = []

        def backend(graph, inputs):
            shape_env = torch._guards.TracingContext.get().fake_mode.shape_env
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            guards.append([str(guard.expr) for guard in shape_env.guards])
            return compiled

        compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
        for inputs in ([torch.ones(length) for length in lengths] for lengths in calls):
            assert_close(compiled(*inputs), function(*inputs))
        return guards

    stock = run()
    fused_gather.enable(keep_sharded=True)
    assert run() == stock and len(stock) > 1


@pytest.mark.slow
def test_importing_patches_nothing_and_does_not_start_cuda():
    program = """
import torch
from torch.distributed.tensor import DTensor, Shard
before = dict(vars(Shard)), dict(vars(DTensor))
import fused_gather
assert torch.ops.fused_gather.gather_unpad.default
assert before == (vars(Shard), vars(DTensor)) and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@on_ranks(2, paths=("staged", "cuda"))
def test_no_graph_is_reused_under_the_other_setting(world):
    """Neither in memory nor from the on-disk cache, which each setting fills for the other."""
    compiled = torch.compile(lambda x: x.full_tensor() + 1, fullgraph=True)
    # Even, because stock torch can load another rank's graph when their shards differ.
    full = world.data(2, 10, 3)
    sharded = world.distribute(full, Shard(1))
    for switch in (fused_gather.disable, fused_gather.enable) * 2:
        switch()
        compiled(sharded)
        with torch.profiler.profile() as profile:
            assert_close(compiled(sharded), full + 1)
        ours = any(event.name.startswith("fused_gather::") for event in profile.events())
        assert ours == fused_gather.is_enabled()
