"""python -m tests.sweep.run [OP ...]: torch's own op samples, on uneven shards under enable().

Of 5 rows, 2 ranks hold 3 and 2, and 4 ranks hold 2, 2, 1 and 0. The table counts ops by their worst
case. It fails if any is wrong, parts the ranks, or raises without being on the list of refusals.
"""

import argparse
import collections
import multiprocessing
import sys

import tests.conftest  # noqa: F401  (sets the ranks' environment)
from tests.support.ranks import PRELOADED, Ranks
from tests.sweep.refusals import is_known

WORST_FIRST = "splits", "wrong", "raises", "refused", "right", "skipped"


def sweep(choose, num_ranks, compiled, count, variant=None):
    """Yields each chosen op's name, its worst verdict, and the case that it is for."""
    ranks = Ranks(num_ranks)
    try:
        for name in choose(ranks.run(_call_names)[0]):
            arguments = {"name": name, "compiled": compiled, "count": count, "variant": variant}
            try:
                results = ranks.run(_call_check, arguments, {"FUSED_GATHER_TRANSPORT": "staged"})
            except AssertionError as error:
                ranks.close()
                ranks, results = Ranks(num_ranks), [[("", "splits", str(error))]]
            found = [
                (
                    "refused"
                    if verdict == "raises" and is_known(name, why, compiled, variant)
                    else verdict,
                    what,
                    why,
                )
                for verdicts in results
                for what, verdict, why in verdicts
            ]
            worst = min(found, key=lambda x: WORST_FIRST.index(x[0]), default=("skipped", "", ""))
            yield name, worst[0], f"{worst[1]}: {worst[2]}"
    finally:
        ranks.close()


# The database takes long to import, and only the ranks need it.
def _call_names():
    from tests.sweep import cases

    return sorted(cases.OPS, key=lambda name: ("Ufunc" in type(cases.OPS[name]).__name__, name))


def _call_check(**kwargs):
    from tests.sweep import cases

    return cases.check(**kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--modes", nargs="+", default=["eager", "compiled"])
    parser.add_argument("--cases", type=int, help="for each op: 8 eager ones, or 1 compiled")
    parser.add_argument(
        "--variant",
        choices=["complex", "flattened", "model"],
        help="take complex samples, shard the second of two dims and merge them, or run the op "
        "within a split model",
    )
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload([*PRELOADED, "tests.sweep.cases"])
    failed = False
    for mode in args.modes:
        for num_ranks in args.ranks:
            counts, count = collections.Counter(), args.cases or (8 if mode == "eager" else 1)
            chosen = lambda every: [x for x in every if not args.ops or x in args.ops]  # noqa: E731
            verdicts = sweep(chosen, num_ranks, mode == "compiled", count, args.variant)
            for name, verdict, case in verdicts:
                counts[verdict] += 1
                print(f"{name}: {verdict}", file=sys.stderr, flush=True)
                if verdict in WORST_FIRST[:3]:
                    failed = True
                    print(f"{name} {verdict}, {mode} on {num_ranks} ranks: {case}\n", flush=True)
            print(f"{mode} on {num_ranks} ranks: {dict(counts)}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    from tests.sweep.run import main  # so that the ranks can import what they are sent

    main()
