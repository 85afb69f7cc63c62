"""A loop of the user's own around an `Accelerator`, beside one process."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fused_gather import context_parallel
from tests.models.families import Block, assert_equal_on_all_ranks, assert_near, text
from tests.models.test_sums import Sent
from tests.support.errors import assert_says, common_error
from tests.support.models import whole
from tests.support.world import on_ranks
from tests.trainers.runs import PATHS, Layout, in_one_process, launched, layouts, llama

slow = pytest.mark.slow


def accelerator_for(world, **options):
    from accelerate import Accelerator

    return Accelerator(cpu=world.device == "cpu", **options)


def train(world, split, rows, folder=None, resumes=False, **options):
    """Four steps of two batches. It saves after two, or resumes there."""
    accelerator = accelerator_for(world, gradient_accumulation_steps=2, **options)
    model, data = split(llama()), text(32, 7)["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    # Accelerate steps a schedule once for each process.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda x: 1 / (1 + x * rows / 4))
    loader = torch.utils.data.DataLoader(data, rows)
    loader, model, optimizer, schedule = accelerator.prepare(loader, model, optimizer, schedule)
    if resumes:
        accelerator.load_state(folder)
    losses, seen = [], []
    for at, batch in enumerate(loader):
        if resumes and at < 4:
            continue
        with accelerator.accumulate(model):
            loss = model(input_ids=batch, labels=batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").cpu())
        seen += accelerator.gather_for_metrics(batch.tolist())
        if at == 3 and folder and not resumes:
            accelerator.save_state(folder)
    assert seen == data.tolist()[16 * resumes :]
    if folder:
        accelerator.save_model(model, folder / "whole")
        accelerator.wait_for_everyone()
    return torch.stack(losses[-4:]), [whole(x).detach().cpu() for x in model.parameters()]


def check_loop(world, first, second, folder):
    losses, weights = in_one_process(world, lambda: train(world, lambda x: x, 4))
    for layout, resumes in [(first, False), (second, True)]:
        with launched(world):
            split = functools.partial(layout.split, world)
            actual = train(world, split, 4 // layout.replicas, folder, resumes)
        for ours, theirs in zip([actual[0], *actual[1]], [losses, *weights], strict=True):
            assert_near(ours, theirs)
        saved = load_file(folder / "whole" / "model.safetensors")
        assert torch.equal(saved["model.layers.0.self_attn.q_proj.weight"], actual[1][1])
        torch.distributed.barrier()


@pytest.mark.core
@on_ranks(2, paths=PATHS)
def test_a_loop_that_resumes_under_the_other_call(world, tmp_path):
    check_loop(world, Layout("tp2"), Layout("cp2"), tmp_path)


@slow
@layouts("dp2 cp2", "dp2 cp2, dp cp")
@on_ranks(4, paths=PATHS)
def test_a_loop_with_replicas(world, layout, tmp_path):
    # A schedule counts replicas' steps, so their number stays.
    check_loop(world, layout, Layout("dp2 tp2"), tmp_path)


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block() for _ in range(3)])

    def forward(self, x, at):
        return self.blocks[at](x).square().sum()


@on_ranks(4, paths=PATHS)
def test_replicas_that_start_apart_and_use_other_weights(world):
    mesh, x = world.mesh_2d, world.data(2, 7, 4)
    torch.manual_seed(0)
    unsplit = Picky().to(world.device)
    torch.manual_seed(world.rank)
    with launched(world):
        accelerator = accelerator_for(world)
        model = accelerator.prepare(context_parallel(Picky().to(world.device), mesh["tp"]))
        assert (accelerator.num_processes, accelerator.process_index) == (2, world.rank // 2)
        with accelerator.split_between_processes([0, 1]) as (own,), accelerator.accumulate(model):
            model(x, own).backward()
    ((unsplit(x, 0) + unsplit(x, 1)) / 2).backward()
    for ours, (name, theirs) in zip(model.parameters(), unsplit.named_parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, name)
    assert_equal_on_all_ranks(*[x.grad for x in model.blocks[:2].parameters()])


@on_ranks(2, paths=PATHS)
def test_hooks_and_autograd_grad_get_whole_gradients_while_it_accumulates(world):
    unsplit, x, seen = Picky().to(world.device), world.data(2, 7, 4), []
    model = Picky().to(world.device)
    model.load_state_dict(unsplit.state_dict())
    expected = torch.autograd.grad(unsplit(x, 0), unsplit.blocks[0].up.weight)[0]
    with launched(world):
        accelerator = accelerator_for(world)
        weight = accelerator.prepare(context_parallel(model, world.mesh)).blocks[0].up.weight
        with accelerator.no_sync(model):
            seen += torch.autograd.grad(model(x, 0), weight)
            loss = model(x, 0)
            with Sent() as sent:
                loss.backward()
        weight.register_hook(lambda grad: seen.append(grad.clone()))
        with accelerator.no_sync(model):
            model(x, 0).backward()
        model(x, 0).backward()
    assert sent.sizes == [] and len(seen) == 3
    for each in (*seen, weight.grad / 3):
        assert_near(each, expected)


@on_ranks(2, paths=("staged",))
def test_a_loader_that_came_first_is_refused(world):
    with launched(world):
        accelerator, model = accelerator_for(world), context_parallel(Picky(), world.mesh)
        accelerator.prepare(torch.utils.data.DataLoader(range(4)))
        assert_says(common_error(accelerator.prepare, model), "prepare the model first")
    with launched(world, is_alone=True):
        assert_says(common_error(accelerator_for(world).prepare, model), "world of 2", "runs 1")
