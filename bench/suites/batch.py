"""What an evaluation collects: one step's batch, and a whole data set's samples."""

import functools
import os
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather, pad_across_processes
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

import fused_gather
from bench import measure
from bench.measure import Contender
from bench.report import Result, progress
from bench.suites.cases import Cases, ours

SHAPES = ["8,32,4", "64,512,128"]
SAMPLE_COUNTS = ["1000", "100000"]
Batch = dict[str, Tensor]


def batch_of(full: Tensor, rank: int) -> Batch:
    """8 tensors. Ranks differ in rows and in length."""
    logits = full[: len(full) - rank % 2, : full.size(1) - rank % 3].float() + rank
    tokens, scores = logits[..., 0].contiguous(), logits[:, 0, 0].contiguous()
    return {
        **{"logits": logits, "ids": tokens.long(), "labels": tokens.long(), "mask": tokens.int()},
        **{"weights": tokens, "index": scores.long(), "score": scores, "length": scores.int()},
    }


def joined(batches: list[Batch]) -> Batch:
    def join(leaves: list[Tensor]) -> Tensor:
        if leaves[0].dim() > 1:
            longest = max(leaf.size(1) for leaf in leaves)
            leaves = [pad(x, [0, 0] * (x.dim() - 2) + [0, longest - x.size(1)]) for x in leaves]
        return torch.cat(leaves)

    return {key: join([batch[key] for batch in batches]) for key in batches[0]}


def objects(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def with_objects(batch: Batch) -> Tensor:
    return joined(objects(batch))["logits"]


def with_accelerate(batch: Batch) -> Tensor:
    """Its result keeps the rows of padding."""
    return gather(pad_across_processes(pad_across_processes(batch, dim=1), dim=0))["logits"]


def start_accelerate(device: str) -> Accelerator:
    # It learns of the ranks from the environment.
    rank, n = dist.get_rank(), dist.get_world_size()
    known = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": n, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({key: str(value) for key, value in known.items()} | dict(os.environ))
    return Accelerator(cpu=device == "cpu")


def batches(full: Tensor, mesh: DeviceMesh) -> Cases:
    start_accelerate(mesh.device_type)
    rank, n = dist.get_rank(), mesh.size()
    everyone = [batch_of(full, peer) for peer in range(n)]
    batch, expected = everyone[rank], joined(everyone)["logits"]
    pieces = expected.split([len(each["logits"]) for each in everyone])
    padded = torch.cat([pad(piece, [0, 0, 0, 0, 0, len(full) - len(piece)]) for piece in pieces])
    contenders = {
        "all_gather_object": Contender(functools.partial(with_objects, batch)),
        "accelerate": Contender(functools.partial(with_accelerate, batch), expected=padded),
        **ours(lambda: fused_gather.gather_batch(batch, pad_value=0)["logits"], mesh.device_type),
    }
    yield str(list(full.shape)), contenders, expected


def samples(count: int, device: str, rounds: int) -> list[Result]:
    """`count` samples over all ranks. Each holds as many, as DistributedSampler deals them, so
    accelerate needs no padding for the columns."""
    accelerator, n = start_accelerate(device), dist.get_world_size()
    count += -count % n
    own = slice(dist.get_rank() * count // n, (dist.get_rank() + 1) * count // n)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(count, 128, generator=generator).to(device)
    boxes = [row[: 4 * (1 + i % 32)].view(-1, 4).clone() for i, row in enumerate(logits)]
    images = [{"boxes": each, "id": i} for i, each in enumerate(boxes)]
    texts = [f"answer {i}: " + "some words " * (i % 16) for i in range(count)]
    columns = {"logits": logits, "labels": logits.argmax(1)}

    def compare(name: str, whole: Any, nbytes: int, *runs: Callable[[], Any]) -> list[Result]:
        contenders = {"all_gather_object": Contender(runs[0]), "accelerate": Contender(runs[1])}
        contenders |= ours(runs[2], device)
        return _compare(f"{count:,} {name}", contenders, whole, nbytes, device, rounds)

    def compare_lists(name: str, whole: list[Any], nbytes: int) -> list[Result]:
        mine = whole[own]
        return compare(
            name,
            whole,
            nbytes,
            lambda: [sample for each in objects(mine) for sample in each],
            lambda: accelerator.gather_for_metrics(mine, use_gather_object=True),
            lambda: fused_gather.gather_samples(mine),
        )

    def joined_objects() -> Batch:
        everyone = objects(batch)
        return {key: torch.cat([each[key] for each in everyone]) for key in batch}

    batch = {key: column[own].clone() for key, column in columns.items()}
    return [
        *compare_lists("dicts of boxes", images, sum(each.nbytes + 8 for each in boxes)),
        *compare_lists("strings", texts, sum(map(len, texts))),
        *compare(
            "rows of logits",
            columns,
            sum(column.nbytes for column in columns.values()),
            joined_objects,
            lambda: accelerator.gather_for_metrics(batch),
            lambda: fused_gather.gather_batch(batch),
        ),
    ]


def _is_equal(actual: Any, expected: Any) -> bool:
    if isinstance(expected, Tensor):
        return torch.equal(actual.to(expected.device), expected)
    if isinstance(expected, dict):
        return all(_is_equal(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_is_equal, actual, expected))
    return actual == expected


def _compare(
    case: str, contenders: dict[str, Contender], whole: Any, nbytes: int, device: str, rounds: int
) -> list[Result]:
    """As measure.compare, for results that are no tensor. A first call is checked and has its
    memory measured. Slow contenders sit out the rounds after their first 4 s."""
    if dist.get_rank() == 0:
        progress(case)

    def seconds(run: Callable[[], object], calls: int) -> float:
        def call() -> None:
            run()
            measure.synchronize(device)

        dist.barrier()
        return measure.worst(statistics.median(timeit.repeat(call, number=1, repeat=calls)))

    def first_call(name: str, contender: Contender) -> Result:
        found: dict[str, Any] = {}

        def run() -> None:
            found["seconds"] = seconds(lambda: found.update(result=contender.run()), 1)

        with contender.setting():
            peak = int(measure.worst(measure.peak_bytes(run, device)))
        correct = not measure.worst(not _is_equal(found.pop("result"), whole))
        return Result(case, name, found["seconds"], correct, nbytes, peak if nbytes >> 22 else None)

    results = [first_call(name, contender) for name, contender in contenders.items()]
    times: list[list[float]] = [[] for _ in results]
    for _ in range(rounds):
        for result, contender, own in zip(results, contenders.values(), times, strict=True):
            if result.seconds + sum(own) < 4:
                with contender.setting():
                    calls = max(1, int(0.1 / min([result.seconds, *own])))
                    own.append(seconds(contender.run, calls))
    for result, own in zip(results, times, strict=True):
        result.seconds = statistics.median(own or [result.seconds])
    return results
