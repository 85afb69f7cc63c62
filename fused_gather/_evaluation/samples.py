"""gather_samples: joins the ranks' lists, and keeps each sample whole."""

from typing import Any

import torch

from fused_gather._evaluation import naming, order
from fused_gather._evaluation.packing import Packer
from fused_gather._evaluation.peers import CPU, Peers
from fused_gather._evaluation.unpacking import unpack
from fused_gather._groups import Group
from fused_gather._native import native
from fused_gather._torch import names


@torch.compiler.disable
def gather_samples(
    samples: list[Any] | None,
    group: Group = None,
    *,
    interleave: bool = False,
    dst: int | None = None,
) -> list[Any] | None:
    """Joins the ranks' lists of samples, in rank order. Nothing is pickled.

    Args:
        samples: A list, which may be empty, or None for no samples. A sample is a tensor, a numpy
            array, a number, a string, None, or containers of those as for `gather_batch`. Samples
            may differ in structure and shape.
        group: As for `gather_unpad`.
        interleave: Whether to take one sample from each rank in turn, which undoes
            `DistributedSampler`. Ranks that have run out are skipped.
        dst: The one rank of `group` that receives.

    Returns:
        A list of copies, which have no gradient, or None on a rank that is not `dst`.

    Example:
        On 2 ranks that hold `[{"boxes": a}, {"boxes": b}]` and `[{"boxes": c}]`,
        `gather_samples(samples, interleave=True)` has `a`, `c` and `b`, each in a dict of its own.
    """
    with names.DisableFuncTorch():
        peers = Peers(group, dst)
        everyone, packer = peers.agree(lambda: _read(samples, interleave, peers))
        host_sizes, gpu_sizes, local_names = zip(*everyone, strict=True)
        _check_all_can_rebuild(local_names, peers)

        message = native.pack_leaves(packer.host.pieces, CPU)
        if peers.needs_gpu or any(size is not None for size in gpu_sizes):
            message = native.pack_leaves([message, *packer.gpu.pieces], peers.gpu)
        sizes = [[host, gpu or 0] for host, gpu in zip(host_sizes, gpu_sizes, strict=True)]
        messages = peers.deliver(message, list(map(sum, sizes)))
        if not peers.receives(peers.rank):
            return None
        parts = messages.split([size for both in sizes for size in both])
        hosts = torch.cat(parts[::2]).cpu().split(host_sizes) if messages.is_cuda else parts[::2]
        lists: list[Any] = []
        try:
            for rank, (host, gpu) in enumerate(zip(hosts, parts[1::2], strict=True)):
                is_at_hand = rank == peers.rank and packer.is_immutable
                lists.append(samples if is_at_hand else unpack(host, gpu, packer.known))
        except naming.NotFound as missing:
            raise TypeError(
                f"a peer's samples hold a {missing}, which this rank has not loaded; import its "
                "module on all ranks"
            ) from None
        return order.join_lists(lists, interleave)


def _read(samples: Any, interleave: bool, peers: Peers) -> tuple[str, Any, Packer]:
    if samples is not None and not isinstance(samples, list | tuple):
        raise TypeError(
            f"samples is a {type(samples).__name__}; pass a list of samples, or join a batch's "
            "columns with gather_batch"
        )
    packer = Packer(peers.use_gpu)
    packer.pack(samples or [], "samples[{}]".format)
    # A CUDA tensor with no elements still needs a message on the GPU to be cut from.
    gpu_size = packer.gpu.nbytes if packer.gpu.pieces else None
    description = packer.host.nbytes, gpu_size, naming.local_names(packer.known)
    return f"gather_samples with {order.show(interleave)}", description, packer


def _check_all_can_rebuild(local_names: tuple[list[str], ...], peers: Peers) -> None:
    needed = set().union(*local_names)
    for rank, held in enumerate(local_names):
        if peers.receives(rank) and (missing := needed.difference(held)):
            raise TypeError(
                f"rank {rank} cannot rebuild its peers' samples, which hold {min(missing)}; define "
                "classes at a module's top level, and use strings, numbers or tuples as keys"
            )
