"""The smallest sequence-parallel model that needs the exact length after a gather."""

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
