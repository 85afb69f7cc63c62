"""Random numbers from a seed of the rank's own, which leave the shared generator in step.

From that generator the ranks would draw the same numbers, and different amounts of them. A compiled
graph cannot change seeds, so what draws is an op.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

TAGS = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe


def _generator(device: torch.device) -> torch.Generator:
    is_cpu = device.type == "cpu"
    return torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]


def next_seed(device: torch.device, rank: int) -> int:
    state = _generator(device).get_state().numpy().tobytes()
    digest = hashlib.blake2b(state, digest_size=7, salt=str(rank).encode()).digest()
    torch.rand(1, device=device)  # the same step on every rank, for the next call's seed
    return int.from_bytes(digest, "little")


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    generator = _generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@torch.library.custom_op("fused_gather::_own_mask", mutates_args=(), tags=TAGS)
def own_mask(like: Tensor, p: float, rank: int) -> Tensor:
    """Each element is true with that probability."""
    generator = torch.Generator(like.device).manual_seed(next_seed(like.device, rank))
    return _empty_mask(like).bernoulli_(p, generator=generator)


@own_mask.register_fake
def _empty_mask(like: Tensor, *_: Any) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.bool)
