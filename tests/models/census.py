"""python -m tests.models.census [FAMILY ...]: every decoder of transformers that ships a plan.

Each takes a training step on 2 ranks beside its unsharded self. A wrong one, or a crash, fails.
"""

import argparse
import collections
import copy
import logging
import sys
import warnings

import tests.conftest  # noqa: F401  (sets the ranks' environment)
from tests.support.ranks import Ranks

CASES = [("context_parallel", (9, 3)), ("tensor_parallel", (4, 2)), ("tensor_parallel", (9, 3))]


def verdict_on(family, call, heads):
    """Raises if the split model is wrong."""
    import fused_gather
    from tests.models import families
    from tests.support.world import World

    inputs = families.text(2, 13)
    try:
        unsharded = families.tiny(family, heads).train()
        model = copy.deepcopy(unsharded)
        copy.deepcopy(unsharded)(**inputs).loss.backward()
    except Exception as error:
        return "does not build", repr(error)[:200]
    try:
        getattr(fused_gather, call)(model, World(2, "staged").mesh)
    except (ValueError, NotImplementedError) as error:
        return "refused", str(error)
    families.check_step(model, unsharded, inputs)
    return "right", ""


def _quiet_verdict_on(**case):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    return verdict_on(**case)


def main():
    from tests.models.families import names_with_a_plan

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    names = parser.parse_args().families or names_with_a_plan()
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
