"""The demo, the example, the benchmarks and the docs' code samples, as users run them."""

import json
import re
import sys

import pytest
import torch

from tests.support.programs import ROOT, output_of, torchrun
from tests.support.world import on_ranks
from tests.trainers.runs import launched

PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text()
]


@pytest.mark.slow
def test_the_demo():
    """tests/native/test_plain_install.py runs it without a launcher."""
    table = output_of(*torchrun(2), "-m", "fused_gather", "demo", cwd=ROOT).rpartition("\n\n")[2]
    rows = {label: rest for label, *rest in (re.split(r"  +", line) for line in table.splitlines())}
    stock_shape, fused_shape = rows["output shape"]
    assert fused_shape == "[batch, 4, s, 8]"
    assert [rows[f"batch 2, length {s}"][1] for s in (100, 200, 101)] == ["ok"] * 3
    assert rows["9 and 3 heads, eager"] == ["FAILS (RuntimeError)", "ok"]
    if torch.__version__.startswith("2.11."):
        assert stock_shape == "[batch, 4, 2*(((s + 1)//2)), 8]"
        assert rows["batch 2, length 101"][0].startswith("FAILS")


@pytest.mark.slow
def test_the_example_learns():
    output = output_of(*torchrun(2), "-m", "examples.train", "--backend=aot_eager", cwd=ROOT)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 30 and losses[-1] < losses[0] / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "stems"),
    [
        (["bench.kernel", "--device=cpu", "--ranks=4"], ["pack", "unpack"]),
        (
            ["bench.collective", "--rounds=1"],
            ["all_to_all", "batch", "compiled", "gather", "ragged", "samples", "scatter", "tokens"],
        ),
    ],
)
def test_benchmarks_check_and_report_their_results(arguments, stems, tmp_path):
    output_of(sys.executable, "-m", *arguments, "--shapes=2,7,8", "--out", tmp_path, cwd=ROOT)
    for stem in stems:
        results = json.loads((tmp_path / f"{stem}.json").read_text())["results"]
        assert len(results) > 1 and all(result["correct"] for result in results)
        assert (tmp_path / f"{stem}.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
@on_ranks(2, paths=("direct",))
def test_the_docs_samples(world, page):
    """A page's samples continue each other, and assert what they show."""
    names = {}
    with launched(world):
        for sample in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(compile(sample, str(page), "exec"), names)
