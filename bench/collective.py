"""The whole collective beside the other ways to get its result. Also runs under torchrun, and
under mpirun, where Open MPI joins in."""

import argparse
import functools

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from bench import measure
from bench.report import add_output_option, report
from bench.suites import all_to_all, batch, gather
from bench.suites.cases import small_integers

# Each with its default shapes.
SUITES = {
    "gather": (gather.gather, gather.SHAPES),
    "compiled": (gather.compiled, gather.SHAPES),
    "scatter": (gather.scatter, gather.SHAPES),
    "ragged": (gather.ragged, gather.SHAPES),
    "all_to_all": (all_to_all.heads, all_to_all.HEAD_SHAPES),
    "tokens": (all_to_all.tokens, all_to_all.TOKEN_SHAPES),
    "batch": (batch.batches, batch.SHAPES),
}


def run(args: argparse.Namespace) -> None:
    mesh = init_device_mesh(args.device, (dist.get_world_size(),))
    for suite in args.suites:
        results, setup = [], measure.describe_ranks(args.device)
        if suite == "samples":  # a shape's first length is the count
            for shape in args.shapes or batch.SAMPLE_COUNTS:
                results += batch.samples(int(shape.split(",")[0]), args.device, args.rounds)
        else:
            cases_of, shapes = SUITES[suite]
            setup += ", bf16"
            for shape in args.shapes or shapes:
                full = small_integers([int(length) for length in shape.split(",")], args.device)
                for case in cases_of(full, mesh):
                    results += measure.compare(*case, args.rounds)
        if dist.get_rank() == 0:
            report(args.out / suite, setup, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = [*SUITES, "samples"]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--shapes", nargs="+", help="instead of each suite's own")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    add_output_option(parser)
    args = parser.parse_args()
    measure.launch(functools.partial(run, args), args.ranks, args.device)


if __name__ == "__main__":
    main()
