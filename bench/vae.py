"""A VAE's decode under `context_parallel`.

With `--memory`, on a GPU or the stand-in: the peak of Wan's VAE for 81 frames of 720p, as one rank
of 8. Otherwise, on 2 CPU ranks: the time of an image of odd height, beside each rank decoding half
of it alone, and beside diffusers' tiling on one rank.
"""

import argparse
import copy
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from diffusers import AutoencoderKL, AutoencoderKLWan
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from bench import measure
from bench.report import add_output_option, hardware, print_table, save_json

RANKS = 8


def memory() -> list[dict[str, Any]]:
    measure.join_fake_group(RANKS, RANKS // 2)
    vae: Any = AutoencoderKLWan()
    vae.to("cuda", torch.bfloat16).eval()
    latents = torch.zeros(1, 16, 21, 90, 160, dtype=torch.bfloat16, device="cuda")
    peaks, results = {}, []
    for name in ("unsplit", "context_parallel"):
        if name != "unsplit":
            fused_gather.context_parallel(vae, init_device_mesh("cuda", (RANKS,)))
        with torch.no_grad():
            peak = measure.peak_bytes(lambda: results.append(vae.decode(latents).sample), "cuda")
        peaks[name] = (peak - results.pop().nbytes) / 2**20
    return [
        {"model": name, "MiB beside the result": f"{peak:.0f}"}
        | {"to an eighth": f"{RANKS * peak / peaks['unsplit']:.2f}x"}
        for name, peak in peaks.items()
    ]


@torch.no_grad()
def times(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    ends = {
        f"{x}_block_types": (f"{y}coderBlock2D",) * 4
        for x, y in [("down", "DownEn"), ("up", "UpDe")]
    }
    sizes: dict[str, Any] = {
        "block_out_channels": [args.width * x for x in (1, 2, 4, 4)],
        "sample_size": 192,
    }
    vae: Any = AutoencoderKL(layers_per_block=2, **sizes, **ends)
    vae.eval()
    tiled, latents = copy.deepcopy(vae), torch.randn(1, 4, args.height, 24)
    tiled.enable_tiling()
    ours = fused_gather.context_parallel(copy.deepcopy(vae), init_device_mesh("cpu", (2,)))
    half = latents.chunk(2, 2)[dist.get_rank()]
    contenders = {
        "two halves side by side": lambda: vae.decode(half).sample,
        "context_parallel": lambda: ours.decode(latents).sample,
        "tiling, on one rank": lambda: (
            tiled.decode(latents).sample if dist.get_rank() == 0 else None
        ),
    }
    expected = vae.decode(latents).sample
    with measure.staged():
        results = {name: run() for name, run in contenders.items()}
        rounds = [
            [measure.seconds(x, "cpu") for x in contenders.values()] for _ in range(args.rounds)
        ]
    results["two halves side by side"] = fused_gather.gather_ragged(
        results["two halves side by side"], 2
    )
    if dist.get_rank() == 0:
        columns, rows = [list(each) for each in zip(*rounds, strict=True)], []
        for (name, result), own in zip(results.items(), columns, strict=True):
            error = (result - expected).abs().max() / expected.abs().max()
            time, ratio = measure.beside(own, columns[0])
            rows.append({"decode": name, "time": time, "ratio": ratio, "error": f"{error:.1e}"})
        report(args, "vae", measure.describe_ranks("cpu"), rows)


def report(args: argparse.Namespace, name: str, setup: str, rows: list[dict[str, Any]]) -> None:
    save_json(args.out / f"{name}.json", setup, rows)
    print(f"\n{name}: torch {torch.__version__}, {setup}")
    print_table(list(rows[0]), [list(row.values()) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--height", type=int, default=33, help="of the latents")
    parser.add_argument("--width", type=int, default=128, help="the default is Stable Diffusion's")
    parser.add_argument("--rounds", type=int, default=5)
    add_output_option(parser)
    args = parser.parse_args()
    if not args.memory:
        measure.launch(functools.partial(times, args), 2, "cpu")
    elif not torch.cuda.is_available():
        sys.exit("there is no CUDA device; put `python -m tests.stand_in` in front")
    else:
        report(args, "vae_memory", hardware("cuda"), memory())


if __name__ == "__main__":
    main()
