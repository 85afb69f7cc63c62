"""A dict of 8 tensors, as at the end of an evaluation step. Ranks differ in rows and in length."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather, pad_across_processes
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

import fused_gather
from bench.measure import Contender
from bench.suites.cases import Cases, ours

SHAPES = ["8,32,4", "64,512,128"]
Batch = dict[str, Tensor]


def batch_of(full: Tensor, rank: int) -> Batch:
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


def with_objects(batch: Batch) -> Tensor:
    batches: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(batches, batch)
    return joined(batches)["logits"]


def with_accelerate(batch: Batch) -> Tensor:
    """Its result keeps the rows of padding."""
    return gather(pad_across_processes(pad_across_processes(batch, dim=1), dim=0))["logits"]


def batches(full: Tensor, mesh: DeviceMesh) -> Cases:
    # accelerate learns of the ranks from the environment.
    rank, n = dist.get_rank(), mesh.size()
    known = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": n, "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({key: str(value) for key, value in known.items()} | dict(os.environ))
    PartialState(cpu=mesh.device_type == "cpu")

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
