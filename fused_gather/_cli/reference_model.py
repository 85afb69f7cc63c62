"""The smallest models that need the exact length after a gather, and heads that do not divide."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

VOCABULARY = 1000


class ReferenceModel(nn.Module):
    """Maps tokens [batch, s] to this rank's attention heads [batch, 8 / ranks, s, 8]."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 64)
        self.norm = nn.RMSNorm(64)
        self.linear = nn.Linear(64, 64, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(self.embedding(tokens))
        if isinstance(hidden, DTensor):
            hidden = hidden.redistribute(placements=[Replicate()])
        heads = self.linear(hidden).view(tokens.size(0), -1, 8, 8).transpose(1, 2)
        return heads.to_local() if isinstance(heads, DTensor) else heads

    def parallelize(self, mesh: DeviceMesh) -> nn.Module:
        plan = {
            "embedding": RowwiseParallel(
                input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False
            ),
            "norm": SequenceParallel(use_local_output=False),
            "linear": ColwiseParallel(use_local_output=False),
        }
        return parallelize_module(self, mesh, plan)


class OddHeads(nn.Module):
    """Attention with 9 query heads and 3 key-value heads, as in SmolLM2."""

    def __init__(self) -> None:
        super().__init__()
        self.head_dim = 8
        self.query, self.key, self.value, self.out = (nn.Linear(72, n) for n in (72, 24, 24, 72))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = self.query, self.key, self.value
        query, key, value = (each(x).unflatten(2, (-1, 8)).transpose(1, 2) for each in layers)
        result = nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
        return self.out(result.transpose(1, 2).flatten(2))
