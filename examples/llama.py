"""A small Llama-style model, and its tensor- and sequence-parallel plan."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)


def rotate(heads: Tensor) -> Tensor:
    """Rotary position embedding of [batch, heads, s, head_dim]."""
    half = heads.size(-1) // 2
    frequencies = 10000.0 ** (-torch.arange(half, device=heads.device) / half)
    angles = torch.arange(heads.size(2), device=heads.device)[:, None] * frequencies
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second = heads[..., :half], heads[..., half:]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        is_grouped = key.size(1) != query.size(1)
        heads = F.scaled_dot_product_attention(
            rotate(query), rotate(key), value, is_causal=True, enable_gqa=is_grouped
        )
        return self.out(heads.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width)
        self.attention = Attention(width, head_dim)
        self.mlp_norm = nn.RMSNorm(width)
        self.mlp = SwiGLU(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(
        self, vocabulary: int = 256, width: int = 64, head_dim: int = 16, num_blocks: int = 2
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, head_dim) for _ in range(num_blocks)))
        self.norm = nn.RMSNorm(width)
        self.output = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.norm(self.blocks(self.embedding(tokens))))


def block_plan() -> dict[str, ParallelStyle]:
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    scatter = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    return {
        "attention_norm": SequenceParallel(),
        "attention": gather,
        "attention.query": ColwiseParallel(),
        "attention.key": ColwiseParallel(),
        "attention.value": ColwiseParallel(),
        "attention.out": scatter,
        "mlp_norm": SequenceParallel(),
        "mlp": gather,
        "mlp.gate": ColwiseParallel(),
        "mlp.up": ColwiseParallel(),
        "mlp.down": scatter,
    }


def parallelize(model: Llama, mesh: DeviceMesh) -> nn.Module:
    """Whatever is sharded along the sequence stays a DTensor, and so keeps its true length."""
    plan: dict[str, ParallelStyle] = {
        "embedding": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False
        ),
        **{f"blocks.*.{path}": style for path, style in block_plan().items()},
        "norm": SequenceParallel(),
        "output": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    """Runs the model on all but the last token."""
    inputs = tokens[:, :-1].contiguous()
    # Only the length varies. Unmarked, the first length would get a static graph of its own.
    torch._dynamo.maybe_mark_dynamic(inputs, 1)
    return F.cross_entropy(model(inputs).flatten(0, 1), tokens[:, 1:].flatten())
