"""python -m tests.models.census [FAMILY ...]: transformers' causal, masked and two-part models.

Each takes a training step on 2 ranks beside its unsharded self. A wrong one, or a crash, fails.
It counts as split if the busiest rank's arithmetic, and under `tensor_parallel` its weights, are
within 1.2x of an even share.
"""

import argparse
import collections
import copy
import logging
import sys
import warnings

import tests.conftest  # noqa: F401  (sets the ranks' environment)
from tests.support.ranks import Ranks

CASES = [(x, y) for x in ("context_parallel", "tensor_parallel") for y in [(4, 2), (9, 3)]]
MOST_SHARE = 1.2


def verdict_on(family, call, heads):
    """Raises if the split model is wrong."""
    import torch

    import fused_gather
    from tests.models import families
    from tests.models.test_two_dims import Arithmetic
    from tests.support.world import World

    inputs, head = families.text(2, 13), families.text_families()[family]
    try:
        unsharded = families.tiny(family, heads, head).train()
        model, trial = copy.deepcopy(unsharded), copy.deepcopy(unsharded)
        with Arithmetic() as theirs:
            trial(**inputs).loss.backward()
    except Exception as error:
        return "does not build", repr(error)[:200]
    try:
        getattr(fused_gather, call)(model, World(2, "staged").mesh)
    except (ValueError, NotImplementedError) as error:
        return "refused", str(error)
    families.check_step(model, unsharded, inputs)
    with Arithmetic() as ours:
        model(**inputs).loss.backward()
    shares = [ours.total / theirs.total]
    if call == "tensor_parallel":
        held = sum(each.to_local().numel() for each in model.parameters())
        shares.append(held / unsharded.num_parameters())
    torch.distributed.all_reduce(shares := 2 * torch.tensor(shares), torch.distributed.ReduceOp.MAX)
    return "split" if shares.max() <= MOST_SHARE else "right", ", ".join(
        f"{x:.2f}x" for x in shares
    )


def _quiet_verdict_on(**case):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    return verdict_on(**case)


def main():
    from tests.models.families import text_families

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    names = parser.parse_args().families or text_families()
    ranks, counts = Ranks(2), collections.defaultdict(collections.Counter)
    for family in names:
        for call, heads in CASES:
            case = {"family": family, "call": call, "heads": heads}
            try:
                verdict, why = ranks.run(
                    _quiet_verdict_on, case, {"FUSED_GATHER_TRANSPORT": "staged"}
                )[0]
            except AssertionError as error:
                ranks.close()
                ranks, verdict, why = Ranks(2), "FAILS", str(error)
            counts[call, heads][verdict] += 1
            print(f"{family}, {call}, heads {heads}: {verdict} {why}", flush=True)
    ranks.close()
    for (call, heads), count in counts.items():
        print(f"{call}, heads {heads}: {dict(count)}")
    sys.exit(any(count["FAILS"] for count in counts.values()))


if __name__ == "__main__":
    from tests.models.census import main  # so that the ranks can import what they are sent

    main()
