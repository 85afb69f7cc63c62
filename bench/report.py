"""Results as a table, JSON and a plot."""

import argparse
import json
import platform
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch


@dataclass
class Result:
    case: str
    contender: str
    seconds: float
    correct: bool
    output_bytes: int
    peak_bytes: int | None = None


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for JSON and plots")


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, ["-" * width for width in widths], *rows]:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)


def save_json(path: Path, setup: str, results: list[dict[str, object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"torch": torch.__version__, "setup": setup, "results": results}
    path.write_text(json.dumps(content, indent=1) + "\n")


def report(stem: Path, setup: str, results: list[Result]) -> None:
    """A case's first contender is its baseline. Exits with 1 after any wrong result."""
    cases: dict[str, dict[str, Result]] = {}
    for result in results:
        cases.setdefault(result.case, {})[result.contender] = result
    speedups = {
        case: {name: next(iter(row.values())).seconds / r.seconds for name, r in row.items()}
        for case, row in cases.items()
    }
    contenders = list(dict.fromkeys(result.contender for result in results))

    def cell(case: str, name: str) -> str:
        if (result := cases[case].get(name)) is None:
            return ""
        text = f"{result.seconds * 1e6:,.1f} us, {speedups[case][name]:.2f}x"
        if result.peak_bytes is not None:
            text += f", {result.peak_bytes / result.output_bytes:.2f} peak"
        return f"{text}, {'ok' if result.correct else 'WRONG'}"

    title = f"{stem.name}: torch {torch.__version__}, {setup}"
    print(f"\n{title}")
    print(f"Time, speed over '{contenders[0]}', peak memory over the result's size, check")
    print_table(["case", *contenders], [[c, *(cell(c, n) for n in contenders)] for c in cases])
    save_json(stem.with_suffix(".json"), setup, [asdict(result) for result in results])
    plot(stem.with_suffix(".png"), title, f"speed over '{contenders[0]}'", speedups)
    if not all(result.correct for result in results):
        sys.exit("some results were wrong")


def plot(path: Path, title: str, label: str, values: dict[str, dict[str, float]]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        progress("no plot: matplotlib is not installed")
        return
    series = list(dict.fromkeys(name for row in values.values() for name in row))
    figure = Figure((9, 1.8 + 0.15 * len(values) * (len(series) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(series) + 1)
    for index, name in enumerate(series):
        points = [
            (i + index * height, row[name]) for i, row in enumerate(values.values()) if name in row
        ]
        bars = axes.barh([y for y, _ in points], [x for _, x in points], height, label=name)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    axes.set_yticks([i + 0.5 - height for i in range(len(values))], list(values))
    axes.set(xscale="log", xlabel=label)
    axes.invert_yaxis()
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8)
    figure.savefig(path, dpi=90)
