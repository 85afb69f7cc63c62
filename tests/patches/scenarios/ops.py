"""For each rule of DTensor's ops, the smallest program that goes wrong without it, on 2 ranks.

Each runs twice, and must return the same: once on plain tensors, and once with a `put` that places
them. `put.check` asserts what only the second run can tell.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import loss_parallel

from fused_gather._dtensor import model_meshes
from fused_gather._dtensor.ops import planner
from tests.models.families import collectives_of
from tests.support.compiling import one_graph_after
from tests.support.gpu_kernels import cudnn_on_the_cpu
from tests.support.models import whole
from tests.support.world import random_tensor

aten = torch.ops.aten
ROWS, COLUMNS, WHOLE, TERMS = Shard(0), Shard(1), Replicate(), Partial()


class Put:
    def __init__(self, mesh):
        self.mesh = mesh

    def __call__(self, tensor, placement=ROWS):
        if self.mesh is None:
            return tensor.clone()
        if placement.is_partial():
            share = [0.25, 0.75][self.mesh.get_local_rank()] * (1 + (placement.reduce_op == "avg"))
            return DTensor.from_local(tensor * share, self.mesh, [placement])
        return distribute_tensor(tensor.clone(), self.mesh, [placement], src_data_rank=None)

    def check(self, holds):
        assert self.mesh is None or holds()

    def as_a_model(self):
        if self.mesh is not None:
            model_meshes.add(self.mesh)

    def within(self, context):
        return contextlib.nullcontext() if self.mesh is None else context()


def data(*shape, dtype=torch.float32):
    return random_tensor(shape or (7, 4), dtype)


def compiled(function):
    return torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)


def replicated_weight(put):
    result = compiled(F.linear)(put(data(3, 7, 4), COLUMNS), put(data(5, 4), WHOLE))
    put.check(lambda: result.placements == (COLUMNS,))
    return result


@torch.inference_mode()
def attention_in_inference(put):
    operands, results = [put(data(1, 2, 7, 4), Shard(2))] * 3, []
    sent = collectives_of(lambda: results.append(F.scaled_dot_product_attention(*operands)))
    assert not sent["all_gather"]
    return results


@torch.inference_mode()
def composite_in_inference(put):
    x = put(data())
    return put(data(1, 4), WHOLE).expand_as(x), put(data(2, 7, 3), COLUMNS).flatten(0, 1), x.ravel()


def read_within_an_op(put):
    return aten._local_scalar_dense(put(data(1, 1), TERMS))


def mixed_list(put):
    return torch._foreach_mul([put(data()), data()], 2)


def list_of_views(put):
    x = put(data())
    torch._foreach_add_([x[1:3], x[2:5]], 1)
    return x


def scaled_by_a_sum(put):
    return data().mul_(put(data()).sum())


def unused_piece(put):
    x = put(data()).requires_grad_()
    whole(x.split(2, 1)[0]).sum().backward()
    return x.grad


def _class_loss(put, more=lambda _: 0, **options):
    logits, labels = put(data(4, 7), COLUMNS).requires_grad_(), torch.tensor([0, 6, 3, 4])
    with put.within(loss_parallel):
        (F.cross_entropy(logits, labels, **options) + more(logits)).backward()
    return logits.grad


def label_smoothing(put):
    return _class_loss(put, label_smoothing=0.1)


def class_loss(put):
    logits = put(data(4, 7), COLUMNS).requires_grad_()
    with put.within(loss_parallel):
        F.nll_loss(logits.log_softmax(1) * 2, torch.tensor([0, 6, 3, 4])).backward()
    return logits.grad


def log_probabilities(put):
    return _class_loss(put, lambda x: x.log_softmax(1).square().sum())


def whole_operand(put):
    put.as_a_model()
    return put(data()) + data()


def write_to_an_activation(put):
    put.as_a_model()
    x = put(data())
    shard = x._local_tensor if isinstance(x, DTensor) else x
    product = shard * torch.ones(4, requires_grad=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()


def compiled_write(put):
    x = put(data())
    torch.compile(lambda view: view.add_(1), backend="aot_eager")(x[1:3])
    return x


def write_to_a_slice(put):
    x = put(data())
    x[1:3].add_(1)
    return x


moved_view = write_to_a_slice


def view_of_a_slice(put):
    x = put(data())
    x[1:5].t()[0].add_(1)
    return x


def misleading_strides(put):
    x = put(data()).t()
    return (x.redistribute(placements=[WHOLE]) if put.mesh else x).t().reshape(-1)


def term_of_a_loss(put):
    put.as_a_model()
    return (put(data()).requires_grad_() * 2).sum().item()


def search(put):
    return put(data(1, 4)).argmax(0)


def overflow(put):
    last, found = data(), torch.zeros(())
    last[-1] = torch.inf
    grads = [put(data(), WHOLE), put(last)]
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.ones(()))
    return found


def convolution(put):
    return F.conv2d(put(data(1, 2, 8, 5), Shard(2)), put(data(2, 2, 3, 3), WHOLE), padding=1)


def as_strided(put):
    return put(data()).as_strided((2, 2), (1, 2))


def fixed_size(put):
    x = put(data(7, 5)).requires_grad_()
    whole(compiled(lambda x: x.cumprod(1))(x)).sum().backward()
    return x.grad


def conjugate(put):
    x = data(4, 6, dtype=torch.complex64)
    return put(x, COLUMNS).conj() @ put(x.T.contiguous(), COLUMNS), torch.linalg.pinv(put(x, WHOLE))


def failed_inverse(put):
    matrices = data(4, 3, 3)
    result = compiled(torch.linalg.inv)(put(matrices))
    matrices[-1] = 0
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.inv(put(matrices))
    return result


def random_fill(put):
    x, results = put(data()), []
    sent = collectives_of(lambda: results.append(torch.rand_like(x)))
    assert not sent
    return results


def list_with_an_empty_shard(put):
    return torch._foreach_norm([put(data(1, 4)), put(data())], torch.inf)


def list_of_terms(put):
    x = put(data(), TERMS)
    torch._foreach_sin_([x[:4], x[2:]])
    return x


def filled_sum(put):
    x = put(data(), TERMS)
    assert not collectives_of(lambda: x.fill_(3))
    return x


def _on_one_graph(put, function):
    run, results = torch.compile(function, backend="aot_eager", fullgraph=True), []
    for step, length in enumerate((8, 7, 10)):
        torch._dynamo.maybe_mark_dynamic(x := put(data(3, length, 4), COLUMNS), 1)
        with one_graph_after(step):
            results.append(run(x))
    return results


def merged_length(put):
    return _on_one_graph(put, lambda x: x.view(-1, 4) * 2)


def whole_slice(put):
    results = _on_one_graph(put, lambda x: x[:, 0:] * 2)
    put.check(lambda: results[0].placements == (COLUMNS,))
    return results


def _in_pieces(put, *shape, dtype=torch.float32):
    return put(data(*shape, dtype=dtype), COLUMNS).flatten(0, 1)


def complex_pieces(put):
    return torch.view_as_real(put(data(6, 2, 2, dtype=torch.complex64), Shard(2)).flatten(1, 2))


def shuffled_pieces(put):
    return [F.channel_shuffle(put(data(2, 2, x, 4, 4), Shard(2)).flatten(1, 2), x) for x in (3, 4)]


def uneven_pieces(put):
    return _in_pieces(put, 2, 13, 4).view(-1), put(data(2, 13, 4), COLUMNS).view(-1)


def counted_pieces(put):
    shapes = (3, 4, 2), (2, 6, 2), (2, 2, 6), (4, 6), (6, 4), (2, 12), (2, 3, 4)
    return [_in_pieces(put, *old).reshape(new) for old in shapes[:2] for new in shapes]


def uneven_mean(put):
    x, results = put(data()), []
    assert not collectives_of(lambda: results.append(x.mean(0)))["all_gather"]
    return results


def mean_of_short_shards(put):
    result = put(data(1, 4)).mean(-1, True)
    put.check(lambda: result.placements == (ROWS,))
    return result


def norm_of_norms(put):
    return [torch.nn.utils.get_total_norm([put(data())] * 2, x).item() for x in (2, torch.inf)]


def mean_loss(put):
    return F.cross_entropy(put(data()), put(torch.arange(7) % 4)), F.mse_loss(
        put(data()), put(-data())
    )


def no_dims(put):
    x = put(data(8, 4))
    return aten.mean.dim(x, []), aten.sum(x, []), aten.std(x, []), aten.amin(x, [], True)


def select_from_the_end(put):
    x = put(data(3, 4, 6), COLUMNS).requires_grad_()
    whole(x.select(-1, 1)).square().sum().backward()
    return x.grad


def squeezed_shard(put):
    return put(data(2, 1, 4)).squeeze(), put(data(2, 1, 4)).squeeze_(), put(data(1, 4)).squeeze(0)


def squeeze_in_place(put):
    return put(data(8, 1, 4)).squeeze_(1).shape


def sharded_norm_weight(put):
    x, weight, bias = (put(each).requires_grad_() for each in (data(), data(4), data(4)))
    whole(F.layer_norm(x, [4], weight, bias)).sin().sum().backward()
    return x.grad, weight.grad, bias.grad


def partial_divisor(put):
    return aten.div.Tensor(2.0, put(data().abs()).sum())


def kept_dims(put):
    return put(data(3, 4, 6), Shard(2)).logsumexp(0, True)


def wide_mask(put):
    return put(data(3, 4, 6), Shard(1)).index_put(
        (put(data(3, 4) > 0, WHOLE),), put(data(1), WHOLE)
    )


def shorter_index(put):
    return put(data()).gather(1, put(torch.arange(12).view(6, 2) % 4))


def masked_rows(put):
    return compiled(lambda x: x[x > 0].sum())(put(data()))


def indexed_write(put):
    rows, index = put(data(2, 4), WHOLE), put(torch.tensor([1, 5]), WHOLE)
    pads = [aten.constant_pad_nd(put(data()), each) for each in ([1, 1], [0, 0, 1, 1])]
    return put(data()).index_add(0, index, rows), put(data()).index_put((index,), rows), pads


def slow_search(put):
    """It would take minutes, so it must not start."""
    make = planner.make

    def watched(plan, call):
        assert not planner.takes_minutes(call)
        return make(plan, call)

    def run(x):
        return aten.addr(x, x[:, 0], x.sum(0))

    with mock.patch.object(planner, "make", watched):
        return compiled(run)(put(data()))


def missing_ring(put):
    x, errors = put(data(1, 2, 8, 4), Shard(2)), []
    if put.mesh is not None:
        # An error that left this context would keep it on.
        with context_parallel(put.mesh, buffers=[data(8)], buffer_seq_dims=[0]):
            try:
                aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)
            except RuntimeError as error:
                errors.append(str(error))
    put.check(lambda: any("no ring" in each for each in errors))


def no_plan(put):
    return torch.unique(put(data().round())), torch.cdist(put(data()), put(data()))


def grouped_heads(put):
    query, key = put(data(1, 6, 5, 4), COLUMNS), put(data(1, 3, 5, 4), COLUMNS)
    with cudnn_on_the_cpu([]):  # torch splits heads only for the GPU's kernels
        result = aten._scaled_dot_product_cudnn_attention(query, key, key, None, True)[0]
    if put.mesh is not None:  # with no gather, which would wait for a rank that has raised
        query, key = data(1, 6, 5, 4), data(1, 3, 5, 4).repeat_interleave(2, 1)
        own = F.scaled_dot_product_attention(query, key, key).chunk(2, 1)[put.mesh.get_local_rank()]
        torch.testing.assert_close(result.to_local(), own)


def view_beside_a_length(put):
    weight, results = put(data(6, 4)), []
    run = torch.compile(lambda x: F.linear(x, weight), backend="aot_eager", fullgraph=True)
    for length in (20, 21, 5, 6):
        x = put(data(length, 3, 4), WHOLE).requires_grad_()
        torch._dynamo.maybe_mark_dynamic(x, 0)
        with torch._dynamo.config.patch(error_on_recompile=bool(results)):
            results.append(run(x))
    return results


def draw_from_values(put):
    return torch.bernoulli(put(data().sigmoid()))


def moved_target(put):
    rows, index = put(data(2, 4), WHOLE), put(torch.tensor([1, 5]), WHOLE)
    return put(data()).index_add_(0, index, rows), put(data()).cumsum_(0)


def unlike_terms(put):
    return put(data(), TERMS).copy_(put(data(), Partial("avg")))


def empty_shard(put):
    return put(data(1, 4)).amax(0)


def partial_test(put):
    return bool((put(data()) > 2).any(0).any())


def dropped_nan(put):
    put.as_a_model()
    results = []
    for row in (0, -1):
        x = data()
        x[row] = torch.nan
        results.append(whole(put(x).amax(0)).isnan())
    return results
