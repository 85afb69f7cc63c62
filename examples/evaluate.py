"""Evaluates a classifier on 101 samples, and gets exactly the metrics of a single process.

DistributedSampler deals the samples out in turn, and repeats the first ones until every rank has as
many. `interleave=True` restores their order, so that the repeats come last and can be cut off.

torchrun --standalone --nproc-per-node 3 -m examples.evaluate
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import fused_gather
from examples import ranks

Row = dict[str, Any]


def make_task() -> tuple[nn.Module, Any]:
    """A model, and texts of 1 to 9 words whose label is the commonest word's class."""
    torch.manual_seed(0)
    texts = [torch.randint(30, [1 + index % 9]) for index in range(101)]
    dataset = [
        {"name": f"text {index}", "words": words, "label": int((words % 3).mode().values)}
        for index, words in enumerate(texts)
    ]
    votes = torch.eye(3).repeat(10, 1) + torch.randn(30, 3) / 2
    return nn.EmbeddingBag.from_pretrained(votes, mode="sum"), dataset


@torch.no_grad()
def predict(model: nn.Module, rows: list[Row], device: str) -> Row:
    logits = torch.cat([model(row["words"][None].to(device)) for row in rows])
    labels = torch.tensor([row["label"] for row in rows], device=device)
    return {"logits": logits, "labels": labels, "names": [row["name"] for row in rows]}


def metrics(outputs: Iterable[Row], count: int) -> Row:
    """Of the first `count` rows."""
    batches = list(outputs)
    logits = torch.cat([batch["logits"] for batch in batches])[:count]
    labels = torch.cat([batch["labels"] for batch in batches])[:count]
    names = [name for batch in batches for name in batch["names"]][:count]
    is_right = (logits.argmax(1) == labels).tolist()
    return {
        "accuracy": sum(is_right) / count,
        "loss": nn.functional.cross_entropy(logits, labels).item(),
        "wrong": [name for name, right in zip(names, is_right, strict=True) if not right],
    }


def evaluate(model: nn.Module, dataset: Any, device: str) -> Row:
    sampler: Any = DistributedSampler(dataset, shuffle=False)
    loader = DataLoader(dataset, batch_size=8, sampler=sampler, collate_fn=list)
    outputs = (
        fused_gather.gather_batch(predict(model, rows, device), interleave=True) for rows in loader
    )
    return metrics(outputs, len(dataset))


def main(device: str) -> None:
    model, dataset = make_task()
    together = evaluate(model.to(device), dataset, device)
    alone = metrics([predict(model, dataset, device)], len(dataset))
    ranks.say(f"accuracy {together['accuracy']:.4f}, loss {together['loss']:.4f}")
    ranks.say(f"the same as one process: {together == alone}")


if __name__ == "__main__":
    ranks.run(main)
