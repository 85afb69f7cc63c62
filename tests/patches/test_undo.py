"""After disable(), torch is as it was: all of it, and not only what the table names."""

import gc
import sys
import types

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._config_module import ConfigModule

import fused_gather
from bench.measure import join_fake_group
from tests.support.compiling import last_graph
from tests.support.programs import ROOT, output_of


def state_of_torch():
    """Each function, class member, setting and table of handlers that a patch could change."""
    found = {}

    def note(path, members):
        for name, value in list(members.items()):
            if callable(value) or hasattr(type(value), "__get__"):
                code = value.__code__ if isinstance(value, types.FunctionType) else None
                found[path, str(name)] = id(value), code, value

    for path, module in list(sys.modules.items()):
        if not path.startswith("torch") or not isinstance(module, types.ModuleType):
            continue
        if isinstance(module, ConfigModule):
            found |= {(path, k): (repr(v),) for k, v in module.get_config_copy().items()}
        note(path, vars(module))
        for name, value in list(vars(module).items()):
            if type(value) is dict:
                note(f"{path}.{name}", value)
            elif issubclass(type(value), type) and value.__module__ == path:
                note(f"{path}.{name}", vars(value))
    for op in [each for each in gc.get_objects() if type(each) is torch._ops.OpOverload]:
        note(str(op), op.py_kernels)
    dispatcher = DTensor._op_dispatcher
    note("handlers", dispatcher._custom_op_handlers)
    note("planner", vars(dispatcher.sharding_propagator))
    return found | {("dispatcher", "implicit"): (dispatcher._allow_implicit_replication,)}


def changes(before):
    """What was imported since, and the registrations of our own ops, are none."""
    after, paths = state_of_torch(), {path for path, _ in before}
    changed = [key for key in before if key not in after or after[key][:2] != before[key][:2]]
    added = [key for key in after.keys() - before.keys() if key[0] in paths]
    ours = [key for key in added if "fused_gather" in repr(after[key][-1])]
    return sorted(".".join(key) for key in changed + ours if "fused_gather" not in str(key))


def main():
    def program():
        sharded = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)], src_data_rank=None)
        last_graph(lambda x: x.full_tensor() @ torch.ones(4, 4), sharded)
        torch.compiler.reset()

    join_fake_group(2)
    mesh = init_device_mesh("cpu", (2,))
    program()  # torch patches itself when it first compiles
    stock = state_of_torch()
    fused_gather.enable(keep_sharded=True, exchange_sizes=True)
    program()
    assert len(changes(stock)) > 25
    fused_gather.disable()
    assert changes(stock) == [], changes(stock)
    DTensor.full_tensor = lambda self: self
    torch._dynamo.config.recompile_limit += 1
    assert len(changes(stock)) >= 2, "it would miss a patch outside the table"


@pytest.mark.slow
@pytest.mark.core
def test_disable_leaves_nothing_behind():
    """In a new process, since what an earlier test left would count as torch's own."""
    output_of(sys.executable, "-c", f"import {__name__} as test; test.main()", cwd=ROOT)
