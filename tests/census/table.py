"""The census as a page of the manual."""

import collections

from tests.census.cases import CALLS

_KINDS = {
    "text": "Text",
    "vision": "Vision",
    "audio": "Audio",
    "vision-language": "Vision and language",
    "diffusion": "Diffusers' transformers",
    "convolution": "Diffusers' autoencoders and UNets",
}
_HEAD = """# Model families

`make census` takes a training step of each model on 2 CPU ranks, at a tiny size, and compares the
result and every gradient with the unsplit model's. `make census ARGS="--table docs/models.md"` then
writes this page. Text models have 4 query heads and 2 key heads;
`--heads 9 3` checks [odd ones](design.md#odd-heads).
A model is **split** if the busiest rank has at most 1.2x an even share of the
arithmetic, and under `tensor_parallel` of the weights. Autoencoders and UNets may have 1.3x.

| Kind | Checked | Split by `context_parallel` | Split by `tensor_parallel` | Wrong | Not checked |
|---|---|---|---|---|---|
"""
_OTHERS = """
A model is not checked if the census cannot build it at a tiny size, or has no inputs for it.

## Right, but not split

The figure is the larger of the two shares.

| Model | `context_parallel` | `tensor_parallel` |
|---|---|---|
"""


def _cell(found):
    if found["verdict"] != "right":
        return found["verdict"].capitalize()
    return f"{max(found['arithmetic'], found.get('weights', 0)):.1f}x"


def of(results):
    by_kind = collections.defaultdict(dict)
    for name, found in sorted(results.items(), key=lambda each: each[0].lower()):
        if found[CALLS[0]]["verdict"] != "does not build":
            by_kind[found["kind"]][name.rstrip("+")] = [found[call] for call in CALLS]
    counts, others, lists = "", "", "\n## Split by both calls\n"
    for kind, title in _KINDS.items():
        models = by_kind[kind]
        verdicts = [[each[at]["verdict"] for each in models.values()] for at in range(len(CALLS))]
        split = [f"{x.count('split')} ({x.count('split') / len(x):.0%})" for x in verdicts]
        rest = sum(each["kind"] == kind for each in results.values()) - len(models)
        wrong = sum(each.count("FAILS") for each in verdicts)
        counts += f"| {title} | {len(models)} | {' | '.join(split)} | {wrong} | {rest} |\n"
        both = [x for x, found in models.items() if all(y["verdict"] == "split" for y in found)]
        lists += f"\n**{title}:** {', '.join(both)}.\n"
        for name in (each for each in models if each not in both):
            others += f"| {name} | {' | '.join(map(_cell, models[name]))} |\n"
    return _HEAD + counts + _OTHERS + others + lists
