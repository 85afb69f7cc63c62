"""Ulysses attention: a rank holds some positions, and trades them for some heads around attention.

Neither the length nor the number of heads has to divide by the number of ranks. With grouped-query
attention the ranks trade whole groups, each a key head, a value head and the query heads that use
them. Splitting queries and keys separately would pair them wrongly, with no error.

torchrun --standalone --nproc-per-node 3 -m examples.ulysses
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fused_gather
from examples import ranks


class Attention(nn.Module):
    def __init__(self, num_heads: int = 10, num_kv_heads: int = 5, head_dim: int = 4) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.query = nn.Linear(num_heads * head_dim, num_heads * head_dim)
        self.key = nn.Linear(num_heads * head_dim, num_kv_heads * head_dim)
        self.value = nn.Linear(num_heads * head_dim, num_kv_heads * head_dim)
        self.out = nn.Linear(num_heads * head_dim, num_heads * head_dim)
        # With fewer groups than ranks, cut each into pieces, with a copy of its key and value each.
        shared = num_heads // num_kv_heads
        needed = min(shared, -(-dist.get_world_size() // num_kv_heads))
        self.copies = next(n for n in range(needed, shared + 1) if shared % n == 0)
        self.num_groups = num_kv_heads * self.copies

    def forward(self, shard: Tensor, length: int) -> Tensor:
        """`shard` is this rank's piece of [batch, length, width] along dim 1, as the result is."""
        query = self.query(shard).unflatten(2, (self.num_groups, -1, self.head_dim))
        key, value = (
            project(shard).unflatten(2, (-1, 1, self.head_dim)).repeat_interleave(self.copies, 2)
            for project in (self.key, self.value)
        )
        # [batch, some positions, all groups, heads, d] to [batch, all positions, some groups, ...]
        groups = fused_gather.all_to_all_unpad(torch.cat([query, key, value], 3), 1, length, 2)
        heads = fused_gather.all_to_all_unpad(attend(groups), 2, self.num_groups, 1)
        return self.out(heads.flatten(2))


def attend(groups: Tensor) -> Tensor:
    """[batch, length, groups, queries + 2, d] to [batch, length, groups, queries, d]."""
    queries = groups[:, :, :, :-2]
    if groups.size(2) == 0:
        return queries  # still in the graph: this rank's backward pass must trade too
    heads = queries.flatten(2, 3), groups[:, :, :, -2], groups[:, :, :, -1]
    query, key, value = (each.transpose(1, 2) for each in heads)
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2).unflatten(2, queries.shape[2:4])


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
