"""The census: each family of transformers and each model of diffusers, under both calls.

Each takes a training step beside its unsplit self. A wrong one, or a crash, fails. It counts as
split if the busiest rank's arithmetic, and under `tensor_parallel` its weights, are within 1.2x of
an even share, or 1.3x for autoencoders and UNets.
"""

import argparse
import collections
import json
import pathlib
import sys

import tests.conftest  # noqa: F401  (sets the ranks' environment)
from tests.census import cases, table
from tests.support.ranks import Ranks


def main():
    parser = argparse.ArgumentParser("python -m tests.census", description=__doc__)
    parser.add_argument("names", nargs="*", help="families, models, or kinds such as `audio`")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--heads", type=int, nargs=2, default=(4, 2), help="of queries and of keys")
    parser.add_argument("--calls", nargs="+", choices=cases.CALLS, default=cases.CALLS)
    parser.add_argument("--out", type=pathlib.Path, default="build/census.json", help="is updated")
    parser.add_argument("--table", type=pathlib.Path, help="such as docs/models.md, from --out")
    args = parser.parse_args()
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    if args.table:
        return args.table.write_text(table.of(results))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    ranks, counts = Ranks(args.ranks), collections.defaultdict(collections.Counter)
    for name, kind in cases.kinds().items():
        for call in args.calls if not args.names or {name, kind} & {*args.names} else ():
            case = {"name": name, "call": call, "heads": args.heads}
            try:
                found = ranks.run(cases.verdict_on, case, {"FUSED_GATHER_TRANSPORT": "staged"})[0]
            except AssertionError as error:
                ranks.close()
                ranks, found = Ranks(args.ranks), {"verdict": "FAILS", "why": str(error)}
            counts[kind, call][found["verdict"]] += 1
            results.setdefault(name, {"kind": kind})[call] = found
            args.out.write_text(json.dumps(results))
            print(f"{name}, {call}:", *(f"{x} {y}" for x, y in found.items() if y), flush=True)
    ranks.close()
    for (kind, call), count in counts.items():
        print(f"{kind}, {call}: {dict(count)}")
    sys.exit(any(count["FAILS"] for count in counts.values()))


main()
