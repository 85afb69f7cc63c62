"""Each rule of DTensor's ops is needed on just the versions that its table names."""

import datetime
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import fused_gather
from fused_gather._dtensor.ops import table
from fused_gather._torch import TORCH_VERSION
from tests.patches.scenarios import ops
from tests.support.models import whole
from tests.support.world import on_ranks

pytestmark = [pytest.mark.core, pytest.mark.slow]


def failures_of(scenario, rules, seconds):
    """On all ranks. In a group of its own, since a rank that fails leaves the other waiting."""
    torch.manual_seed(0)
    expected = scenario(ops.Put(None))
    group, found = dist.new_group(), [None, None]
    mesh, failure = DeviceMesh.from_group(group, "cpu"), None
    group.set_timeout(datetime.timedelta(seconds=seconds))
    torch.compiler.reset()
    table._rules_for.cache_clear()
    with mock.patch.object(table, "RULES", rules), fused_gather.enabled():
        try:
            torch.manual_seed(0)
            assert_close(tree_map(whole, scenario(ops.Put(mesh))), expected, atol=1e-4, rtol=1e-4)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
    table._rules_for.cache_clear()
    dist.all_gather_object(found, failure)
    return list(filter(None, found))


# Torch takes half a minute to plan the CPU's attention.
MARKS = dict.fromkeys(["missing_ring", "attention_in_inference"], pytest.mark.variant)


@pytest.mark.parametrize(
    "name", [pytest.param(x.test, marks=MARKS.get(x.test, ())) for x in table.RULES]
)
@on_ranks(2, paths=("staged",))
def test_it_fails_without_the_rule(world, name):
    (rule,) = [each for each in table.RULES if each.test == name]
    assert not (found := failures_of(getattr(ops, name), table.RULES, 120)), found[0]
    if rule.since <= TORCH_VERSION < (rule.before or (99, 0)):
        others = [each for each in table.RULES if each is not rule]
        assert failures_of(getattr(ops, name), others, 1), "this torch does not need the rule"
