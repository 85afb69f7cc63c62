"""Ulysses attention: a rank holds some positions, and trades them for some heads around attention.

Neither the length nor the number of heads has to divide by the number of ranks.

torchrun --standalone --nproc-per-node 3 -m examples.ulysses
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_gather
from examples import ranks


class Attention(nn.Module):
    def __init__(self, num_heads: int = 5, head_dim: int = 8) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.project = nn.Linear(num_heads * head_dim, 3 * num_heads * head_dim)
        self.out = nn.Linear(num_heads * head_dim, num_heads * head_dim)

    def forward(self, shard: Tensor, length: int) -> Tensor:
        """`shard` is this rank's piece of [batch, length, width] along dim 1, as the result is."""
        qkv = self.project(shard).unflatten(-1, (3, self.num_heads, -1))
        # [batch, some positions, 3, all heads, d] to [batch, all positions, 3, some heads, d]
        qkv = fused_gather.all_to_all_unpad(qkv, 1, length, 3)
        heads = fused_gather.all_to_all_unpad(attend(qkv), 2, self.num_heads, 1)
        return self.out(heads.flatten(2))


def attend(qkv: Tensor) -> Tensor:
    """[batch, length, 3, heads, d] to [batch, length, heads, d]."""
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


def main(device: str) -> None:
    torch.manual_seed(0)
    model = Attention().to(device)
    model.compile(dynamic=True, fullgraph=True)
    for length in (31, 101, 64):
        shard = fused_gather.take_shard(torch.randn(2, length, 40).to(device), 1)
        output = model(shard, length)
        output.sum().backward()
        ranks.say(f"length {length}: rank 0 holds {list(output.shape)}")


if __name__ == "__main__":
    ranks.run(main)
