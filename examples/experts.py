"""A mixture-of-experts layer with one expert on each rank, and no cap on an expert's tokens.

torchrun --standalone --nproc-per-node 3 -m examples.experts
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fused_gather
from examples import ranks


def make_expert(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Experts(nn.Module):
    """The router is the same on all ranks, and the expert is this rank's own."""

    def __init__(self, router: nn.Linear, expert: nn.Module) -> None:
        super().__init__()
        self.router, self.expert = router, expert

    def forward(self, tokens: Tensor) -> Tensor:
        """[tokens, width], in and out."""
        weights, choices = self.router(tokens).softmax(-1).max(-1)
        order = choices.argsort(stable=True)
        counts = nn.functional.one_hot(choices, self.router.out_features).sum(0).tolist()
        routed, sizes = fused_gather.all_to_all_ragged(
            tokens[order], 0, 0, counts, return_sizes=True
        )
        answers = fused_gather.all_to_all_ragged(self.expert(routed), 0, 0, sizes, counts)
        return answers[order.argsort()] * weights[:, None]


def main(device: str) -> None:
    torch.manual_seed(0)
    router = nn.Linear(16, dist.get_world_size())
    torch.manual_seed(1 + dist.get_rank())
    model = Experts(router, make_expert(16)).to(device)
    model.compile(dynamic=True, fullgraph=True)
    for count in (40, 7, 100):
        output = model(torch.randn(count + dist.get_rank(), 16).to(device))
        output.sum().backward()
        ranks.say(f"{count} tokens: rank 0 holds {list(output.shape)}")


if __name__ == "__main__":
    ranks.run(main)
