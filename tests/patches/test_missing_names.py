"""When one of torch's private names moves, only the feature that needs it fails."""

import re
import sys

import pytest

from tests.support.programs import ROOT, output_of

# Hides names from fused_gather alone: torch itself would have moved with them.
PROGRAM = """
import pkgutil, re, sys, torch, torch.distributed as dist

def resolve_name(path, resolve=pkgutil.resolve_name):
    if re.search(sys.argv[1], path):
        raise AttributeError(path)
    return resolve(path)

pkgutil.resolve_name = resolve_name
import fused_gather as fg

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = torch.arange(3.0)
gather = lambda x, **options: fg.gather_unpad(x, 0, 3, **options)
features = {
    "eager": lambda: fg.all_to_all_ragged(fg.gather_ragged(gather(x), 0), 0, 0, [3]),
    "async": lambda: gather(x, async_op=True) + 0,
    "grad": lambda: torch.autograd.grad(gather(y := x.clone().requires_grad_()), y, x)[0],
    "compile": lambda: torch.compile(gather, backend="aot_eager", fullgraph=True)(x),
    "enable": lambda: fg.enable() or x,
}
for name, feature in features.items():
    try:
        assert feature().equal(x)
    except Exception as error:
        assert "supports torch 2.11 to 2.16" in str(error), error
        print(name)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "failing"),
    [
        (".", ["async", "grad", "compile", "enable"]),
        ("debug|checkpoint", []),
        ("_StridedShard", ["enable"]),
        ("_SingleLevelFunction", ["grad"]),
    ],
)
def test_names_taken_away(hidden, failing):
    assert output_of(sys.executable, "-c", PROGRAM, hidden, cwd=ROOT).split() == failing


def test_private_names_stay_in_one_folder():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    files = [path for path in ROOT.glob("fused_gather/**/*.py") if "_torch" not in path.parts]
    files.remove(ROOT / "fused_gather/_patches/table.py")
    assert len(files) > 20
    assert [path.name for path in files if private.search(path.read_text())] == []
