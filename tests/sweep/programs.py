"""Short random programs of views, writes and reductions on shards, against plain tensors.

python -m tests.sweep.programs [--ranks 2 3 4] [--seeds 0 1000] [--compiled] [--model]

4 ranks are 2x2. With --model a program runs within a split model, and also has hooks.
"""

import argparse
import functools
import logging
import random
import re
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import fused_gather
from fused_gather._models.scope import active_grid
from tests.support import inside
from tests.support.errors import assert_says
from tests.support.models import whole
from tests.support.world import World, placed

# In each, `a` and `b` are earlier values, `d` and `e` are dims of `a`, and `at` holds indices.
VIEWS = [
    *("a.transpose({d}, {e})", "a.narrow({d}, 1, a.size({d}) - 1)", "a.select({d}, -1)"),
    *("a.unsqueeze({d})", "a.squeeze({d})", "a.view(-1)", "a.view(-1, a.size(-1))", "a[::2]"),
    *("a.chunk(2, {d})[-1]", "a.split(2, {d})[0]", "a.detach()", "a.diagonal(0, {d}, {e})"),
    *("a.view(a.size(0), -1)", "a.view(-1, a.size(-1)).view(a.shape)", "a[..., :2]"),
]
WRITES = [
    *("a.mul_(2)", "a.add_(1)", "a.add_(b * 1)", "a.mul_(b.detach().cos())", "a.copy_(b * 2)"),
    *("a.fill_(3)", "a.zero_()", "a.clamp_(min=0.1)", "a.masked_fill_(a > 0.3, -1)"),
    "a.sub_(b.sum())",
    *("a.__setitem__(slice(1, 3), 5)", "a.__setitem__(-1, b.mean())", "a.__setitem__(at, 2)"),
    *("a.index_add_({d}, at, a.index_select({d}, at).sin())", "a.index_fill_({d}, at, 4)"),
    "torch.add(b.detach().expand_as(a) * 1, 1, out=a.detach())",
    "torch._foreach_add_([a, b], 1.5)",
    *("a.__setitem__(a.detach() > 0.3, b.sum())", "a.cumsum_({d})"),
]
OTHERS = [
    *("a.sum({d})", "a.mean({d})", "a.amax({d})", "a.sum()", "a.mean()", "a.max()"),
    *("a.cumsum({d})", "a.mean({d}, True)", "a.square().sum({d}, True)", "a.softmax({d})"),
    *("a.flip({d})", "a + 1", "a * b", "a + b", "a.sin()", "a.reshape(-1) * 2"),
    *("a.flatten(0, 1) * 2", "a.clone()", "torch.cat([a, b], {d})", "a @ b.mT"),
    *("a.index_select({d}, at)", "a.logsumexp({d})", "move(a, {d})"),
    *("move(a, {d}).transpose({d}, {e}).reshape(-1) + 1", "a.argmax({d}) * 1.0"),
]
HOOKS = ["a.register_hook(lambda grad: grad.cumsum({d}))", "a.register_hook(lambda grad: grad * 2)"]
# Where Dynamo splits a program, it cannot pass on a view's _StridedShard, nor every gathered view.
BETWEEN_GRAPHS = "doesn't allow specify shard_order", "bind basic symbols", "torch would trace as"


def move(tensor, dim):
    """A copy that is sharded along that dim."""
    if (grid := active_grid()) is not None and tensor.dim():
        tensor = inside.split_along(tensor, (int(dim),) * len(grid.axes))
    elif isinstance(tensor, DTensor) and tensor.dim():
        shard = [Shard(each) for each in range(tensor.dim())][dim]  # `dim` may be symbolic
        is_flat = tensor.device_mesh.ndim == 1
        tensor = tensor.redistribute(placements=[shard] if is_flat else [Replicate(), shard])
    return tensor.clone()


def as_function(lines, reads_shards=False):
    """Shards that are only read, after each line, must change nothing."""
    held = []

    def read(values):
        held.extend(each.to_local() for each in values.values() if isinstance(each, DTensor))

    names = [line.partition(" = ")[0] for line in lines if " = " in line]
    lines = [f"{line}; read(locals())" for line in lines] if reads_shards else lines
    body = ["v0, v1 = x * 1, y * 1", *lines, f"return [v0, v1, {', '.join(names)}]"]
    scope = {"torch": torch, "move": move, "read": read}
    exec("def program(x, y, at):\n    " + "\n    ".join(body), scope)
    return scope["program"]


def outcome(function, inputs, has_grad):
    x, y, at = inputs
    x, y = (each.detach().requires_grad_(has_grad) for each in (x, y))
    values = function(x, y, at)
    wholes = [whole(each) for each in values]
    terms = [(each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in wholes]
    gradients = torch.autograd.grad(sum(terms), [x, y]) if has_grad else ()
    return values, [each.detach() for each in (*wholes, *map(whole, gradients))]


def make(choose, inputs, has_grad, kinds=(VIEWS, WRITES, OTHERS)):
    """Lines that plain torch runs, with results that are neither empty nor huge."""
    lines, values = [], list(inputs[:2])
    while len(lines) < 6:
        kind = choose.choice(kinds)
        a, b = max(choose.choices(range(len(values)), k=2)), choose.randrange(len(values))
        d, e = (choose.randrange(max(values[a].dim(), 1)) for _ in "de")
        text = re.sub(r"\bb\b", f"v{b}", re.sub(r"\ba\b", f"v{a}", choose.choice(kind)))
        line = ("" if kind in (WRITES, HOOKS) else f"v{len(values)} = ") + text.format(d=d, e=e)
        # Autograd does not see a write through detach(), so no gradient is defined after one.
        if has_grad and ("out=" in line or line.endswith(".detach()")):
            continue
        # Torch drops the hooks of a view that is written to.
        hooked = [int(x[1 : x.index(".")]) for x in lines if "register_hook" in x]
        if kind is WRITES and any(values[each]._base is not None for each in hooked):
            continue
        if "detach() > 0.3" in line and values[a].dim() == 0:  # torch makes a plain index of it
            continue
        # Which of equal values wins, and what a write to two aliases does first, is not defined.
        if (
            "argmax" in line and any(" = " not in x for x in lines)
        ) or f"[v{a}, v{a}], 1.5" in line:
            continue
        try:
            found, _ = outcome(as_function([*lines, line]), inputs, has_grad)
        except (RuntimeError, IndexError):
            continue
        if all(0 < each.numel() < 999 for each in found):
            lines, values = [*lines, line], found
    return lines


def check_scalar(value, expected):
    try:
        assert_close(value.item(), expected.item(), atol=1e-3, rtol=1e-3)
    except RuntimeError as error:
        assert_says(str(error), "item()", "full_tensor()")


def check(world, seed, compiled):
    choose = random.Random(seed)
    shape = choose.choice([(7, 4), (5, 3), (2, 5, 3), (3, 7, 2), (2, 7), (6, 1, 5)])
    inputs = world.data(*shape, seed=seed), world.data(*shape, seed=seed + 1), torch.tensor([1, 0])
    has_grad = choose.random() < 0.5
    lines = make(choose, inputs, has_grad)
    shards, ndim = [Shard(dim) for dim in range(len(shape))], 2 if world.size == 4 else 1
    placements = [
        choose.choices(options, k=ndim)
        for options in (shards, [*shards, Replicate(), Partial()], [Replicate()])
    ]
    function = as_function(lines, reads_shards=not compiled and seed % 2)
    _, expected = outcome(function, inputs, has_grad)
    if compiled:
        torch.compiler.reset()
        # Torch cannot return every view of a DTensor from a graph.
        function = torch.compile(
            lambda *args, program=function: [whole(each).clone() for each in program(*args)],
            backend="aot_eager",
            dynamic=choose.random() < 0.7,
        )
    try:
        with torch.inference_mode(not (compiled or has_grad or seed % 3)):
            ours = [placed(world, x, *where) for x, where in zip(inputs, placements, strict=True)]
            values, actual = outcome(function, ours, has_grad)
        assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        if world.rank == 0:  # alone, as a script logs
            for value, wanted in zip(values, expected, strict=False):
                if value.numel() == 1:
                    check_scalar(value, wanted)
    except Exception as error:
        if compiled and any(text in str(error) for text in BETWEEN_GRAPHS):
            return False
        program = "\n".join(lines)
        what = f"seed {seed}: {shape} placed {placements[:2]}, {has_grad=}\n{program}"
        raise AssertionError(what) from error
    return True


def check_in_a_model(world, seed, compiled):
    choose = random.Random(seed)
    shape = choose.choice([(7, 4), (5, 3), (2, 5, 3), (3, 7, 2), (2, 7), (6, 1, 5)])
    inputs = world.data(*shape, seed=seed), world.data(*shape, seed=seed + 1), torch.tensor([1, 0])
    has_grad, model = choose.random() < 0.6, inside.model_of(world)
    has_hooks = has_grad and not compiled and seed % 2
    lines = make(choose, inputs, has_grad, [VIEWS, WRITES, OTHERS, *[HOOKS] * has_hooks])
    dims = [choose.choices(range(len(shape)), k=1 + (world.size == 4)) for _ in "xy"]
    program = as_function(lines)

    def within(x, y, at):
        x, y = inside.split_along(x, tuple(dims[0])), inside.split_along(y, tuple(dims[1]))
        return [each.clone() for each in program(x, y if seed % 5 else inside.whole(y), at)]

    function = functools.partial(model, within)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", dynamic=choose.random() < 0.7)
    _, expected = outcome(lambda *args: [x.clone() for x in program(*args)], inputs, has_grad)
    try:
        with torch.inference_mode(not (compiled or has_grad or seed % 3)):
            assert_close(outcome(function, inputs, has_grad)[1], expected, atol=1e-3, rtol=1e-3)
    except Exception as error:
        if any(text in str(error) for text in [*BETWEEN_GRAPHS * compiled, "two views of one"]):
            return False
        program = "\n".join(lines)
        raise AssertionError(
            f"seed {seed}: {shape} along {dims}, {has_grad=}\n{program}"
        ) from error
    return True


def check_seeds(seeds, compiled, in_a_model=False):
    """How many of the programs torch could run."""
    logging.getLogger("fused_gather").disabled = True
    fused_gather.enable()
    try:
        run = check_in_a_model if in_a_model else check
        return sum(run(World(dist.get_world_size(), "staged"), x, compiled) for x in seeds)
    finally:
        logging.getLogger("fused_gather").disabled = False


def main():
    import tests.conftest  # noqa: F401  (sets the ranks' environment)
    from tests.support.ranks import Ranks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 3, 4])
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 1000])
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--model", action="store_true")
    args, failures = parser.parse_args(), 0
    for num_ranks in args.ranks:
        ranks = Ranks(num_ranks)
        for seed in range(*args.seeds):
            try:
                arguments = {"seeds": [seed], "compiled": args.compiled, "in_a_model": args.model}
                ranks.run(check_seeds, arguments, {"FUSED_GATHER_TRANSPORT": "staged"})
            except AssertionError as error:
                print(f"on {num_ranks} ranks, seed {seed}: {error}", flush=True)
                ranks.close()
                ranks, failures = Ranks(num_ranks), failures + 1
        ranks.close()
    sys.exit(f"{failures} programs failed" if failures else 0)


if __name__ == "__main__":
    from tests.sweep.programs import main  # so that the ranks can import what they are sent

    main()
