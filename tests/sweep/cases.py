"""One op of torch's OpInfo database on uneven shards, against the unsharded op. Runs on ranks."""

import datetime
import functools
import itertools
import logging
import random
import warnings

import numpy
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import fused_gather
from fused_gather._dtensor.keep_sharded.replicating import Scope
from tests.support import inside
from tests.support.world import World

# The result of those left out is whatever memory held.
OPS = {op.full_name: op for op in op_db if "empty" not in op.name and "resize" not in op.name}
_turns = itertools.count()


class RaiseOnRandom(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.nondeterministic_seeded not in func.tags or "flash" in func.name()
        return func(*args, **(kwargs or {}))


def tensors_in(value):
    return [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def outcome(function, arguments):
    """The results, and the gradients of the inputs that have one."""
    results = pytree.tree_leaves(function(*arguments))
    results = [x.full_tensor() if isinstance(x, DTensor) else x for x in results]
    inputs = [x for x in tensors_in(arguments) if x.requires_grad]
    outputs = [x for x in tensors_in(results) if x.requires_grad]
    gradients = []
    if inputs and outputs:
        weights = [torch.arange(1, 1 + x.numel()).sin().view(x.shape).to(x.dtype) for x in outputs]
        gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
        gradients = [
            torch.zeros(x.shape, dtype=x.dtype) if grad is None else grad
            for x, grad in zip(inputs, gradients, strict=True)
        ]
    return results, [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]


def rows_of_piece(size):
    """For a dim that is made by merging two: those of the second, and odd if they can be."""
    divisors = [rows for rows in range(2, size) if size % rows == 0]
    return min(divisors, key=lambda rows: (rows % 2 == 0, -rows), default=1)


def cases_of(op, num_ranks, count, variant):
    """Samples with a dim to shard, of as many different lengths as there are."""
    dtypes = [torch.cfloat] if variant == "complex" else [torch.float32, torch.int64, torch.cfloat]
    dtypes = [dtype for dtype in dtypes if op.supports_dtype(dtype, "cpu")]
    found = {}
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    for dtype in dtypes[:1]:
        has_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, has_grad), 40):
            arguments = (sample.input, *sample.args), sample.kwargs
            tensors = tensors_in(arguments)
            if tensors and all(x.layout == torch.strided and x.numel() for x in tensors):
                for dim, size in enumerate(tensors[0].shape):
                    found.setdefault(size, []).append((arguments, dim))
    choose = random.Random(op.full_name)
    sizes = sorted(found, key=lambda size: (size % num_ranks == 0, size != 5, size))
    if variant == "flattened":
        sizes.sort(key=lambda size: (rows_of_piece(size) == 1, rows_of_piece(size) % 2 == 0))
    lists = [choose.sample(found[size], len(found[size])) for size in sizes]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return [(*case, choose.random() < 0.5) for case in itertools.islice(filter(None, turns), count)]


def sharded(world, arguments, dim, all_alike, variant):
    first = tensors_in(arguments)[0]

    def place(x):
        is_alike = x is first or (all_alike and x.shape[: dim + 1] == first.shape[: dim + 1])
        if is_alike and variant == "flattened":  # a _StridedShard, where torch has a plan
            pieces = x.detach().unflatten(dim, (-1, rows_of_piece(x.size(dim)))).contiguous()
            local = world.distribute(pieces, Shard(dim + 1)).flatten(dim, dim + 1).clone()
        else:
            local = world.distribute(x.detach().clone(), Shard(dim) if is_alike else Replicate())
        return local.requires_grad_(x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, place, arguments)


def within_a_model(world, op, arguments, dim, all_alike):
    """The op as a line of a split model. On 4 ranks both calls split its first tensor."""
    model, (leaves, tree) = inside.model_of(world), pytree.tree_flatten(arguments)
    first = tensors_in(arguments)[0]
    dims = (dim, (dim + all_alike) % first.dim())[: 1 + (world.size == 4)]
    is_alike = [
        isinstance(x, torch.Tensor) and (x is first or (all_alike and x.shape == first.shape))
        for x in leaves
    ]

    def line(*tensors):
        tensors, values = list(tensors), []
        for leaf, is_split in zip(leaves, is_alike, strict=True):
            value = tensors.pop(0) if isinstance(leaf, torch.Tensor) else leaf
            values.append(inside.split_along(value, dims) if is_split else value)
        args, kwargs = pytree.tree_unflatten(values, tree)
        return pytree.tree_map_only(torch.Tensor, torch.clone, op.op(*args, **kwargs))

    return lambda args, kwargs: model(line, *tensors_in((args, kwargs)))


def verdict_of(world, op, arguments, dim, all_alike, compiled, variant):
    scope = Scope(world.mesh)  # as in the forward pass of a parallelized module

    def function(args, kwargs):
        # Torch cannot make again every view of a DTensor that a compiled function returns.
        return pytree.tree_map_only(torch.Tensor, torch.clone, scope.run(op.op, *args, **kwargs))

    def copy(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    try:
        with RaiseOnRandom():
            function(*pytree.tree_map_only(torch.Tensor, copy, arguments))
        expected = outcome(function, pytree.tree_map_only(torch.Tensor, copy, arguments))
    except Exception:
        return "skipped", ""
    if variant == "model":
        ours = within_a_model(world, op, arguments, dim, all_alike)
        given = pytree.tree_map_only(torch.Tensor, copy, arguments)
    else:
        ours, given = function, sharded(world, arguments, dim, all_alike, variant)
    if compiled:
        torch.compiler.reset()
        ours, function = (
            torch.compile(x, dynamic=True, backend="aot_eager") for x in (ours, function)
        )
    try:
        actual = outcome(ours, given)
    except Exception as error:
        try:  # torch cannot compile some ops at a symbolic shape at all
            outcome(function, pytree.tree_map_only(torch.Tensor, copy, arguments))
        except Exception:
            return "skipped", ""
        return "raises", f"{type(error).__name__}: {error}"
    try:
        assert_close(actual, expected, atol=1e-3, rtol=1e-3, equal_nan=True)
    except Exception as error:
        return "wrong", str(error)
    return "right", ""


@functools.cache
def _start():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def check(name, compiled, count, variant):
    """For each case, what it was, this rank's verdict and why. Raises if the ranks part ways."""
    _start()
    fused_gather.enable()
    world, op, verdicts = World(dist.get_world_size(), "staged"), OPS[name], []
    store = dist.distributed_c10d._get_default_store()
    for arguments, dim, all_alike in cases_of(op, world.size, count, variant):
        shapes = [list(x.shape) for x in tensors_in(arguments)]
        what = f"{shapes}, dim {dim} of {'all' if all_alike else 'the first'}"
        verdict, why = verdict_of(world, op, arguments, dim, all_alike, compiled, variant)
        keys = [f"sweep {turn} {rank}" for turn in [next(_turns)] for rank in range(world.size)]
        store.set(keys[world.rank], verdict)
        try:  # a rank that has raised may have left its peers in a collective
            store.wait(keys, datetime.timedelta(seconds=30 if compiled else 8))
        except RuntimeError:
            raise AssertionError(f"{what}: {verdict} alone: {why}") from None
        raised = {store.get(key) == b"raises" for key in keys}
        assert len(raised) == 1, f"{what}: {verdict}, unlike a peer: {why}"
        verdicts.append((what, verdict, why))
    return verdicts
