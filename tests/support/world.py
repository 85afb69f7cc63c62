"""`@on_ranks` runs a test's body on every rank, with a `world` that says where it is."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from tests.stand_in import library

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
needs_stand_in = pytest.mark.skipif(not library.can_build(), reason="needs CUDA's torch and nvcc")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32),
    *(torch.float64, torch.complex64, torch.complex128),
]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@functools.cache
def _mesh(device, shape, names):
    return init_device_mesh(device, shape, mesh_dim_names=names)


@dataclass(frozen=True)
class World:
    size: int
    path: str  # "direct" or "staged" on the CPU, "cuda", or "stand-in" for a GPU

    @property
    def device(self):
        return "cpu" if self.path in ("direct", "staged") else "cuda"

    @property
    def environment(self):
        return {"FUSED_GATHER_TRANSPORT": "auto" if self.device == "cuda" else self.path}

    @property
    def rank(self):
        return dist.get_rank()

    @property
    def name(self):
        return dist.group.WORLD.group_name

    @property
    def mesh(self):
        return _mesh(self.device, (self.size,), ("tp",))

    @property
    def mesh_2d(self):
        return _mesh(self.device, (2, self.size // 2), ("dp", "tp"))

    def data(self, *shape, dtype=torch.float32, seed=0):
        """The same on every rank, for a seed."""
        return random_tensor(shape, dtype, seed).to(self.device)

    def shard(self, tensor, dim):
        return chunks(tensor, self.size, dim)[self.rank]

    def distribute(self, tensor, *placements):
        mesh = self.mesh if len(placements) == 1 else self.mesh_2d
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def on_ranks(*sizes, slow=(), paths=("direct", "staged", "cuda")):
    """`slow` has further sizes, for the slow tier."""
    marks = {"cuda": needs_gpu, "stand-in": [needs_stand_in]}
    return pytest.mark.parametrize(
        "world",
        [
            pytest.param(World(n, path), id=f"{path}{n}", marks=[*marks.get(path, ()), *tier])
            for some, tier in [(sizes, ()), (slow, [pytest.mark.slow])]
            for n in some
            for path in paths
        ],
    )


# One process with no group, whose test can be any rank of a fake one.
on_the_stand_in = on_ranks(1, paths=("stand-in",))


def random_tensor(shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        wide = dtype if dtype.itemsize >= 4 else torch.float32
        wide = torch.complex64 if dtype == torch.complex32 else wide
        return torch.randn(shape, dtype=wide, generator=generator).to(dtype)
    high = 2 if dtype == torch.bool else min(torch.iinfo(dtype).max, 2**62)
    return torch.randint(high, shape, generator=generator).to(dtype)


def chunks(tensor, num_ranks, dim):
    """torch.chunk, with the empty pieces that it leaves out."""
    pieces = list(tensor.chunk(num_ranks, dim))
    return pieces + [tensor.narrow(dim, 0, 0)] * (num_ranks - len(pieces))


def _bytes(tensor):
    # On its own device: torch's copy to the host negates a strided, lazily negated view twice.
    dense = tensor.new_empty(tensor.shape).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).view(*tensor.shape, tensor.itemsize)


def assert_same_bytes(actual, expected):
    got, wanted = ((x.shape, x.dtype, x.device) for x in (actual, expected))
    assert got == wanted, f"got {got}, expected {wanted}"
    if actual.numel() and not torch.equal(_bytes(actual), _bytes(expected)):
        where = tuple((_bytes(actual) != _bytes(expected)).any(-1).nonzero()[0].tolist())
        raise AssertionError(
            f"first difference at {where} of {list(actual.shape)}: "
            f"{actual[where]} instead of {expected[where]}"
        )


def placed(world, full, *placements):
    """A DTensor with the value `full`, also for Partial."""
    replicated = [Replicate() if placement.is_partial() else placement for placement in placements]
    base = world.distribute(full, *replicated)
    local = base.to_local()
    for mesh_dim, placement in enumerate(placements):
        if placement == Partial():
            local = local / base.device_mesh.size(mesh_dim)
    return DTensor.from_local(
        local, base.device_mesh, placements, shape=base.shape, stride=base.stride()
    )


def terms(world, *shape, dtype=torch.float32):
    """Every rank's input. Small integers, so that sums are exact in any order and dtype."""
    return [(world.data(*shape, seed=rank) * 4).round().to(dtype) for rank in range(world.size)]


def token_exchange(world, counts, shape, dim=0, dtype=torch.float32):
    """What this rank sends and gets, and the sizes of both, if rank q sends r counts[q][r] rows."""

    def piece(q, r):
        lengths = [*shape[:dim], counts[q][r], *shape[dim + 1 :]]
        return world.data(*lengths, dtype=dtype, seed=q * world.size + r)

    sent = torch.cat([piece(world.rank, r) for r in range(world.size)], dim)
    received = torch.cat([piece(q, world.rank) for q in range(world.size)], dim)
    return sent, received, counts[world.rank], [row[world.rank] for row in counts]
