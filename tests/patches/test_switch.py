"""enable() and disable()."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.guards import GuardBuilder
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._inductor import tiling_utils
from torch.distributed.tensor import Shard, _api
from torch.fx.experimental import proxy_tensor
from torch.testing import assert_close

import fused_gather
from tests.support.world import on_ranks

pytestmark = pytest.mark.core
OWNERS = (
    Shard,
    GuardBuilder,
    AOTAutogradCacheDetails,
    _api._FromTorchTensor,
    proxy_tensor,
    tiling_utils,
)


def snapshot():
    return [dict(vars(owner)) for owner in OWNERS]


@pytest.fixture(autouse=True)
def ends_disabled():
    yield
    fused_gather.disable()


def test_both_are_idempotent_and_disable_restores_torch_exactly():
    stock = snapshot()
    fused_gather.disable()
    fused_gather.enable()
    patched = snapshot()
    fused_gather.enable()
    assert fused_gather.is_enabled() and snapshot() == patched != stock
    fused_gather.enable(exchange_sizes=True)
    for _ in range(2):
        fused_gather.disable()
        assert not fused_gather.is_enabled() and snapshot() == stock


def test_the_context_manager_restores_the_setting_before_it():
    forward = vars(_api._FromTorchTensor)["forward"]
    with fused_gather.enabled():
        with pytest.raises(KeyError), fused_gather.enabled(exchange_sizes=True):
            assert vars(_api._FromTorchTensor)["forward"] is not forward
            raise KeyError
        assert fused_gather.is_enabled() and vars(_api._FromTorchTensor)["forward"] is forward
    assert not fused_gather.is_enabled()


@pytest.mark.parametrize(
    ("owner", "name", "fixed_in"),
    [(proxy_tensor, "set_proxy_slot", "2.16"), (tiling_utils, "get_pw_red_splits", "2.12")],
)
def test_a_shim_is_active_only_where_it_is_needed(owner, name, fixed_in):
    stock = getattr(owner, name)
    fused_gather.enable()
    assert (getattr(owner, name) is not stock) == (torch.__version__ < fixed_in)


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


@on_ranks(2)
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
