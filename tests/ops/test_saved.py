"""What users store: exported programs, and results."""

import io
import re
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import fused_gather
from tests.models.families import assert_near, both, each_call
from tests.ops.saved import checkpoint_4
from tests.support.errors import assert_says, error_of
from tests.support.programs import peers_program, saved_program
from tests.support.world import on_ranks

SAVED = Path(__file__).parent / "saved"
# The ops that no program in saved/ holds.
PINNED_SCHEMAS = [
    # Only eager calls reach these.
    "_all_gather_into(Tensor shard, int dim, SymInt size, SymInt[] sizes, str grad, "
    "Tensor(a!) out, bool async_op, str group_name) -> Tensor(a!)",
    "_reduce_scatter_into(Tensor tensor, int dim, SymInt rows, SymInt[] sizes, str op, "
    "Tensor(a!) out, bool async_op, str group_name) -> Tensor(a!)",
    # Only the code of torch.compile holds these.
    "_enter_call(str kind, SymInt[] shape, int dim, ScalarType dtype, bool is_on_cpu, "
    "str group_name, bool is_prelude, SymInt[] shard_rows) -> ()",
    "_entered(Tensor tensor, str kind, SymInt[] shape, SymInt dim, bool is_on_cpu, "
    "str group_name) -> Tensor",
    "_mask_on_host(Tensor table) -> (Tensor, Tensor)",
    "_head_in_chunks(Tensor hidden, Tensor weight, Tensor? bias, Tensor index, SymInt[] steps, "
    "float[] numbers) -> (Tensor, Tensor)",
    # Only Inductor's code holds this, and so an AOTInductor package for a GPU.
    "_matmul_after_gather(Tensor whole, Tensor weight) -> Tensor",
    # Only Dynamo's graphs hold this.
    "_attend(Tensor query, Tensor key, Tensor value, Tensor? mask, SymInt? start, "
    "float dropout_p, float? scale) -> Tensor",
    "_compare_inputs(Tensor[] tensors, SymInt[] sizes, str group_names) -> Tensor",
    # Newer than the last format.
    "_own_mask(Tensor like, float p, SymInt rank) -> Tensor",
    "_attention_spans(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, "
    "Tensor? bounds, Tensor? labels, SymInt start, bool is_causal, SymInt? window, "
    "bool is_additive, float? cap, float dropout_p, float? scale, bool[] learned, SymInt rank) "
    "-> (Tensor, Tensor)",
    "_flash_spans(Tensor? padding, Tensor? query_ends, Tensor? key_ends, Tensor? positions, "
    "SymInt[] shape, SymInt[] reach, bool is_causal) -> (Tensor, Tensor)",
    "_fetch_rows(Tensor tensor, SymInt dim, SymInt size, SymInt[] bounds, SymInt rows, str mode, "
    "float value, bool is_adjoint, str group_name) -> Tensor",
    "_documents_on_host(Tensor documents) -> Tensor",
    # Only a joint graph holds these, which export does not save.
    "_attention_spans_backward(Tensor grad, Tensor seed, Tensor?[] tensors, Tensor? bounds, "
    "Tensor? labels, SymInt start, bool is_causal, SymInt? window, bool is_additive, float? cap, "
    "float dropout_p, float? scale, bool[] learned) -> Tensor[]",
    "_head_in_chunks_backward(Tensor[] grads, Tensor index, Tensor?[] tensors, SymInt[] steps, "
    "float[] numbers, bool[] learned) -> Tensor[]",
    "_attention_dropout_backward(Tensor grad, Tensor seed, Tensor?[] tensors, SymInt? start, "
    "float dropout_p, float? scale, bool[] learned) -> Tensor[]",
]


@pytest.mark.core
@pytest.mark.parametrize("kind", ["plain", "lowered-direct", "lowered-staged"])
@on_ranks(2, paths=("direct", "staged"))
def test_programs_of_format_1(world, kind):
    """saved/format_1.py has their source."""
    module = torch.export.load(SAVED / "format-1" / f"{kind}-{world.rank}.pt2").module()
    ragged = world.data(7, 3)
    for size in (9, 12):
        x = world.data(2, size, 4)
        expected = (
            *(x * 2, x[:1], world.shard(x * 3, 1), world.shard(torch.maximum(x, x * 2), 1)),
            *((x * 2).split([1, 3], 2)[world.rank], ragged, ragged),
        )
        assert_close(module(x, ragged.split([2, 5])[world.rank]), expected)


@pytest.mark.core
@pytest.mark.parametrize("kind", ["plain", "lowered"])
@pytest.mark.parametrize("saved_on", ["direct", "staged"])
@on_ranks(2, paths=("direct", "staged"))
def test_programs_of_format_2(world, kind, saved_on):
    """saved/format_2.py has their source."""
    module = torch.export.load(SAVED / "format-2" / f"{kind}-{saved_on}-{world.rank}.pt2").module()
    ragged, up, down = world.data(7, 3), world.data(4, 6), world.data(6, 4, seed=1)
    routed, counts = [([0, 2, 3, 4], [1, 3]), ([1, 5, 6], [1, 2])][world.rank]
    # Torch's lowering tied rank 1's program to odd lengths, when it traced the program's guards.
    for size in (9, 12 if kind == "plain" else 13):
        x = world.data(2, size, 4)
        expected = (
            *(x, world.shard(x * 3, 1), (x * 1.5).split([1, 3], 2)[world.rank], ragged),
            *(world.shard(x, 2), ragged[routed], torch.tensor([2, 5]), torch.tensor(counts)),
            *(x @ up, world.shard(x @ up @ down * 2, 1)) * 2,
        )
        assert_close(module(x, ragged.split([2, 5])[world.rank], up, down), expected)


@pytest.mark.core
@pytest.mark.parametrize("kind", ["plain", "lowered"])
@pytest.mark.parametrize("saved_on", ["direct", "staged"])
@on_ranks(2, paths=("direct", "staged"))
def test_programs_of_format_3(world, kind, saved_on):
    """saved/format_3.py has their source."""
    module = torch.export.load(SAVED / "format-3" / f"{kind}-{saved_on}-{world.rank}.pt2").module()
    ragged, up, down = world.data(7, 3), world.data(4, 6), world.data(6, 4, seed=1)
    routed = [[0, 2, 3, 4], [1, 5, 6]][world.rank]
    for size in (9, 12 if kind == "plain" else 13):
        x = world.data(2, size, 4)
        expected = (
            *(x, world.shard(x * 3, 1), world.shard(x, 2), ragged, ragged[routed]),
            *(x @ up, world.shard(x @ up @ down * 2, 1)) * 3,
        )
        assert_close(module(x, ragged.split([2, 5])[world.rank], up, down), expected)


@pytest.mark.core
@pytest.mark.parametrize("kind", ["plain", "lowered"])
@pytest.mark.parametrize("saved_on", ["direct", "staged"])
@on_ranks(2, paths=("direct", "staged"))
def test_programs_of_format_4(world, kind, saved_on):
    """saved/format_4.py has their source."""
    module = torch.export.load(SAVED / "format-4" / f"{kind}-{saved_on}-{world.rank}.pt2").module()
    ragged, up, down = world.data(7, 3), world.data(4, 6), world.data(6, 4, seed=1)
    heads = world.data(1, 3, 7, 8)
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    for size in (9, 12 if kind == "plain" else 13):
        x = world.data(2, size, 4)
        *results, dropped = module(x, ragged.split([2, 5])[world.rank], up, down, heads)
        expected = (
            *(x, world.shard(x * 3, 1), world.shard(x, 2), ragged),
            *(x @ up, world.shard(x @ up @ down * 2, 1)) * 2,
            world.shard(attended, 2),
        )
        assert_close(tuple(results), expected)
        # Each of 7 equal weights is dropped or doubled.
        assert_close(dropped * 3.5, (dropped * 3.5).round())
        assert dropped.shape == expected[-1].shape and len(dropped.unique()) > 1


@pytest.mark.core
@each_call
@on_ranks(2, paths=("staged",))
def test_checkpoints_of_format_4(world, call):
    """saved/checkpoint_4.py wrote them, on 2 ranks. The second step needs the optimizer's state."""
    plan, inputs = (
        [checkpoint_4.PLAN] * (call is fused_gather.tensor_parallel),
        checkpoint_4.inputs(),
    )
    model, unsharded = both(world, call, checkpoint_4.make(), *plan)
    optimizers = [checkpoint_4.optimizer_of(each) for each in (model, unsharded)]
    checkpoint_4.step(unsharded, optimizers[1], inputs)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizers[0]), strict=True))
    dcp.load(state, checkpoint_id=SAVED / "format-4" / call.__name__)
    set_state_dict(
        model, optimizers[0], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    for each, optimizer in zip((model, unsharded), optimizers, strict=True):
        checkpoint_4.step(each, optimizer, inputs)
    for ours, theirs in zip(model.parameters(), unsharded.parameters(), strict=True):
        assert_near(ours, theirs, tolerance=1e-5)


@pytest.mark.core
def test_every_op_is_in_a_saved_program_or_pinned():
    held = set()
    for path in SAVED.glob("format-*/*.pt2"):
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist())).decode("latin-1")
        assert not re.search(r"\w\.py\b", content), f"{path} names a source file"
        held |= set(re.findall(r'"torch\.ops\.fused_gather\.([\w.]+)"', content))
    others = [
        str(schema).removeprefix("fused_gather::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("fused_gather::")
        and f"{schema.name.partition('::')[2]}.{schema.overload_name or 'default'}" not in held
    ]
    assert sorted(others) == sorted(PINNED_SCHEMAS)


@on_ranks(2)
def test_a_program_from_another_rank_is_refused(world):
    x = world.data(7, 4)
    peers = peers_program(lambda x: fused_gather.reduce_scatter_unpad(x, 0), x, lowered=True)
    assert_says(error_of(peers, x), "rank 1 expects 4 rows" if world.rank else "expects 3 rows")


@pytest.mark.parametrize("lowered", [False, True])
@on_ranks(2, paths=("staged", "cuda"))
def test_a_program_that_exchanges_sizes_can_be_saved(world, lowered):
    def function(piece):
        return fused_gather.gather_ragged(piece, 0), fused_gather.all_to_all_ragged(
            piece, 0, 1, [1, 2]
        )

    full = world.data(7, 3)
    piece = full.split([2, 5])[world.rank].clone()
    module = torch.export.load(io.BytesIO(saved_program(function, piece, lowered=lowered))).module()
    assert_close(module(piece), (full, full.split([1, 2], 1)[world.rank]))


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_saving_a_result_that_was_never_waited_for(world):
    fused_gather.enable()
    full = world.data(2, 7, 5)
    shard, sharded = world.shard(full, 1), world.distribute(full, Shard(1))
    saved = io.BytesIO()
    results = [
        fused_gather.gather_unpad(shard, 1, 7, async_op=True),
        fused_gather.all_to_all_unpad(shard, 1, 7, 2, async_op=True),
        sharded.redistribute(placements=[Replicate()], async_op=True).to_local(),
    ]
    torch.save(results, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert_close([result * 1 for result in loaded], [full, world.shard(full, 2), full])
