"""The kernels that we call only on GPUs, by their definitions, so that CPU ranks can take those
branches. Each also refuses what the real one refuses. On a GPU, a test compares the two."""

import collections
import contextlib
import math
import sys
import types
from unittest import mock

import torch
import torch.nn.functional as F

from fused_gather._collectives.attention import cudnn, kernels
from fused_gather._torch import names

_ASK_FOR_THE_DEVICE = (
    "fused_gather._collectives.attention",
    "fused_gather._dtensor.ops.randomness",
    "fused_gather._models.rules.pointwise",
)
calls = collections.Counter()


def scores_of(query, key, bias, is_causal, scale=None, diagonal=0):
    scores = query @ key.mT * (scale or query.size(-1) ** -0.5) + (0 if bias is None else bias)
    is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device)
    return scores.masked_fill(is_later.triu(1 + diagonal), -math.inf) if is_causal else scores


def by_definition(query, key, value, bias, is_causal, scale=None, diagonal=0):
    return scores_of(query, key, bias, is_causal, scale, diagonal).softmax(-1) @ value


def _in_float32(tensors, is_causal, scale, diagonal):
    query, key, value = (each.float() for each in tensors)
    key, value = (x.repeat_interleave(query.size(1) // key.size(1), 1) for x in (key, value))
    return by_definition(query, key, value, None, is_causal, scale, diagonal).to(tensors[0].dtype)


def can_use_flash(given):
    is_half = given.query.dtype in (torch.float16, torch.bfloat16)
    return is_half and given.query.size(3) == given.value.size(3) <= 256


def flash(query, key, value, dropout_p, is_causal, *, scale):
    """Takes [batch, heads, length, d] and grouped heads. The last query sees the last key."""
    calls["flash"] += 1
    assert query.size(3) % 8 == 0 and query.itemsize == 2 and dropout_p == 0
    return [_in_float32((query, key, value), is_causal, scale, key.size(2) - query.size(2))]


def can_use_efficient(given):
    return given.query.dtype != torch.float64 and given.query.size(1) == given.key.size(1)


def efficient(query, key, value, *options):
    """Takes [batch, length, heads, d]. Its mask 1 starts at the top left, and 2 at the end."""
    calls["efficient"] += 1
    *unused, dropout_p, mask_type, keeps_sums = options
    assert unused == [None] * 5 and dropout_p == 0 and (keeps_sums or not query.requires_grad)
    assert query.size(2) == key.size(2) and query.size(3) % 8 == value.size(3) % 8 == 0
    tensors = [each.transpose(1, 2) for each in (query, key, value)]
    diagonal = key.size(1) - query.size(1) if mask_type == 2 else 0
    return [_in_float32(tensors, mask_type > 0, None, diagonal).transpose(1, 2)]


def _any_backend(query, key, value, mask, *args, **options):
    """Torch makes a new bias of a boolean mask. It checks no other's address, on torch 2.11."""
    if mask is not None:
        calls["masked"] += 1
        assert mask.size(-1) == key.size(2) and (mask.stride(-1) == 1 or key.size(2) == 1)
        assert mask.dtype == torch.bool or mask.storage_offset() * mask.itemsize % 16 == 0
        assert query.size(1) == key.size(1), "it would hold all scores"
    return F.scaled_dot_product_attention(query, key, value, mask, *args, **options)


def _answering(name, answer):
    def get(tensor):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith(_ASK_FOR_THE_DEVICE)
        return answer if is_ours else getattr(torch._C.TensorBase, name).__get__(tensor)

    return mock.patch.object(torch.Tensor, name, property(get), create=True)


@contextlib.contextmanager
def gpu_branches(world):
    """It does nothing on a GPU."""
    calls.clear()
    functions = types.SimpleNamespace(pad=F.pad, scaled_dot_product_attention=_any_backend)
    choices = {
        "can_use_flash_attention": can_use_flash,
        "can_use_efficient_attention": can_use_efficient,
    }
    patches = [
        *(_answering("is_cuda", True), _answering("is_cpu", False)),
        mock.patch.multiple(names, flash_attention=flash, efficient_attention=efficient),
        mock.patch.object(cudnn, "is_chosen", return_value=False),
        mock.patch.multiple(kernels, F=functions, **choices),
    ]
    with contextlib.ExitStack() as stack:
        for each in patches if world.device == "cpu" else ():
            stack.enter_context(each)
        yield


@contextlib.contextmanager
def cudnn_on_the_cpu(shapes):
    def ungrouped(query, *others):
        return [x.repeat_interleave(query.size(1) // x.size(1), 1) for x in others]

    def forward(query, key, value, bias, _, dropout_p=0.0, is_causal=False, *rest, scale=None):
        shapes.append((query.size(2), key.size(2)))
        key, value = ungrouped(query, key, value)
        result = by_definition(query, key, value, bias, is_causal, scale)
        sums = scores_of(query, key, bias, is_causal, scale).logsumexp(-1, keepdim=True)
        seeds, result = (torch.tensor(0), torch.tensor(0)), torch.empty_like(query).copy_(result)
        return result, sums.contiguous(), None, None, *shapes[-1], *seeds, None

    def backward(grad, query, key, value, result, sums, _, __, bias, *rest, scale=None):
        assert rest[2:4] == (query.size(2), key.size(2)) and result.shape == grad.shape
        inputs, (key, value) = (query, key, value), ungrouped(query, key, value)
        weights = (scores_of(query, key, bias, rest[-1], scale) - sums).exp()
        scores = weights * (grad @ value.mT - (grad * result).sum(-1, keepdim=True))
        scores = scores * (scale or query.size(-1) ** -0.5)
        grads = scores @ key, scores.mT @ query, weights.mT @ grad
        grads = [g.unflatten(1, (x.size(1), -1)).sum(2) for x, g in zip(inputs, grads, strict=True)]
        return tuple(torch.empty_like(x).copy_(g) for x, g in zip(inputs, grads, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")
        yield
