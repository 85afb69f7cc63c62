import pytest
import torch

from examples import evaluate
from tests.support.programs import ROOT, output_of, torchrun
from tests.support.world import on_ranks


@on_ranks(2, 3)
def test_the_metrics_are_those_of_one_process(world):
    model, dataset = evaluate.make_task()
    model.to(world.device)
    assert len(dataset) % world.size
    logits = torch.cat([model(row["words"][None].to(world.device)) for row in dataset])
    labels = torch.tensor([row["label"] for row in dataset], device=world.device)
    wrong = [dataset[index]["name"] for index in (logits.argmax(1) != labels).nonzero()]
    assert 0 < len(wrong) < 50
    assert evaluate.evaluate(model, dataset, world.device) == {
        "accuracy": (101 - len(wrong)) / 101,
        "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
        "wrong": wrong,
    }


@pytest.mark.slow
def test_as_a_program():
    output = output_of(*torchrun(3), "-m", "examples.evaluate", cwd=ROOT)
    assert output.endswith("the same as one process: True\n")
