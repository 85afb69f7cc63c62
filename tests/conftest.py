import inspect
import os
import shutil
import tempfile

# Before torch is imported, here or in the ranks.
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    TORCHINDUCTOR_COMPILE_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Otherwise each new rank spends ten seconds trying out the compiler.
    TORCHINDUCTOR_VEC_ISA_OK="1",
)
for _name in ("FUSED_GATHER_TRANSPORT", "FUSED_GATHER_CHECK"):
    os.environ.pop(_name, None)
# Ranks outnumber cores. A thread of gloo's that preempts its rank then spins on the rank's lock.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# One compile cache that starts cold and that all ranks share.
_CACHE = tempfile.mkdtemp(prefix="fused_gather-tests-")
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", _CACHE)

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support", "tests.patches.scenarios")

from tests.support.ranks import Ranks, Skipped  # noqa: E402

_running = {}


def pytest_addoption(parser):
    parser.addoption(
        "--one-world",
        action="store_true",
        help="run each test on its fewest ranks only, and on the staged transport if it takes that",
    )


def _in_further_worlds(items):
    worlds = {item: item.callspec.params["world"] for item in items if "world" in item.fixturenames}
    first = {}
    for item in sorted(worlds, key=lambda x: (worlds[x].path == "direct", worlds[x].size)):
        first.setdefault(item.function, worlds[item])
    return {item for item, world in worlds.items() if world != first[item.function]}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """After `-m` and `-k`."""
    left_out = _in_further_worlds(items) if config.getoption("one_world") else set()
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    parameters = inspect.signature(pyfuncitem.obj).parameters
    if "world" not in parameters:
        return None
    kwargs = {name: pyfuncitem.funcargs[name] for name in parameters}
    world = kwargs["world"]
    key = world.size, "stand-in" if world.path == "stand-in" else world.device
    if key not in _running:
        _running[key] = Ranks(*key)
    try:
        results = _running[key].run(pyfuncitem.obj, kwargs, world.environment)
    except BaseException:
        _running.pop(key).close()  # the ranks may be out of step
        raise
    if isinstance(results[0], Skipped):
        pytest.skip(results[0])
    return True


def pytest_runtest_logreport(report):
    """A run that is cut short should still tell why a test failed."""
    if report.failed and "gpu" in report.keywords:
        print(f"\n{report.longreprtext}", flush=True)


def pytest_sessionfinish():
    for ranks in _running.values():
        ranks.close()
    shutil.rmtree(_CACHE, ignore_errors=True)
