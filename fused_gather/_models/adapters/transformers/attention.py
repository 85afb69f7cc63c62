"""Transformers' kinds of attention, each as a call of the one rule."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from fused_gather._collectives.attention import scores
from fused_gather._dtensor.ops import fallback
from fused_gather._models import scope
from fused_gather._models.engine import inputs, masks
from fused_gather._models.rules import attention
from fused_gather._torch import names

# The tensors that a model passes to any kind, which the eager one has no use for, beside the sinks.
_KNOWN = "s_aux", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "num_items_in_batch"


def run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """It takes [batch, heads, positions, d], and returns [batch, positions, heads, d]."""
    operands = query, key, value, mask, dropout_p, is_causal
    if cap is None and sinks is None:
        result = F.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=True)
    else:
        options = scale, True, cap, None if sinks is None else sinks.view(1, -1, 1, 1)
        result = inputs.unseen(attention.attend, scope.active_grid(), None, *operands, *options)
    return result.transpose(1, 2).contiguous()


def keeps_groups(original: Callable[..., Any], attention_mask: Any, key: Any, *rest: Any) -> bool:
    """Beside a mask transformers repeats the key heads, and all their copies would be sent."""
    if scope.active_grid() is not None and isinstance(key, DTensor):
        has_rows = isinstance(attention_mask, Tensor) and attention_mask.dim() == 4
        if has_rows and attention_mask.size(2) > 1:
            return True
    return original(attention_mask, key, *rest)


def choose(original: Callable[..., Any], table: Any, attn_implementation: Any, default: Any) -> Any:
    function = original(table, attn_implementation, default)
    if scope.active_grid() is None:
        return function
    if attn_implementation == "flex_attention":
        return _as_flex
    return functools.partial(_as_eager, function) if function is default else function


def _as_flex(
    _: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    mask, bias = attention_mask, given.get("position_bias")
    if isinstance(mask, BlockMask):
        _log_block_mask()
        shape = *mask.shape[:2], query.size(2), key.size(2)
        mask = inputs.unseen(create_mask, mask.mask_mod, *shape, query.device)
    elif mask is not None and mask.size(3) != key.size(2):
        mask = mask[..., : key.size(2)]
    if bias is not None and mask is not None:
        bias = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    options = given.get("scaling"), given.get("softcap"), given.get("s_aux")
    mask = mask if bias is None else bias
    return run(query, key, value, mask, given.get("dropout", 0.0), False, *options), None


@torch.compiler.assume_constant_result
def _log_block_mask() -> None:
    fallback.say_once("builds a mask of length by length, since it cannot describe a BlockMask")


def _as_eager(function: Any, module: Any, *args: Any, **given: Any) -> Any:
    """A model with sinks or a soft cap names them for flash attention, and so needs no weights."""
    cap, sinks, scale = given.get("softcap"), given.get("s_aux"), given.get("scaling")
    is_special = (cap is not None or sinks is not None) and scale is not None
    if not (is_special and len(args) == 4 and masks.is_described(args[3])):
        return function(module, *args, **given)
    others = [x for name, x in given.items() if isinstance(x, Tensor) and name not in _KNOWN]
    is_own = sinks is None or sinks is getattr(module, "sinks", None)
    is_known = is_own and not others and _is_as_named(function, cap is not None, sinks is not None)
    if not is_known or _has_readers(module, given):
        return function(module, *args, **given)
    dropout_p = given.get("dropout", 0.0) if module.training else 0.0
    query, key, value, mask = args
    return run(query, key, value, mask, dropout_p, False, scale, cap, sinks), None


def _has_readers(module: Any, given: dict[str, Any]) -> bool:
    """Of the weights. Transformers' own hooks stay, and read them only when asked."""
    config = getattr(module, "config", None)
    if given.get("output_attentions", getattr(config, "output_attentions", False)):
        return True
    sources = [getattr(each, "__module__", "") for each in module._forward_hooks.values()]
    return not all([each.startswith("transformers.") for each in sources])


@torch.compiler.assume_constant_result
def _is_as_named(function: Any, has_cap: bool, has_sinks: bool) -> bool:
    with names.DisableTorchFunction(), names.disable_current_modes():
        return _probe(function, has_cap, has_sinks)


@functools.cache
def _probe(function: Any, has_cap: bool, has_sinks: bool) -> bool:
    """Whether it gives our result on a few numbers, and reads nothing else of its module."""
    numbers = torch.arange(3 * 4 * 5 * 8, dtype=torch.float32, device="cpu").square().sin()
    query, key, value = numbers.view(3, 1, 4, 5, 8)
    sinks, cap = numbers[1:5] if has_sinks else None, 0.7 if has_cap else None
    module = types.SimpleNamespace(num_key_value_groups=2, training=False, sinks=sinks)
    operands = query, key[:, :2], value[:, :2], numbers[:25].view(1, 1, 5, 5)
    with torch.autocast("cpu", enabled=False):
        try:
            theirs = function(module, *operands, scaling=0.4, softcap=cap, s_aux=sinks)[0]
        except (AttributeError, TypeError, RuntimeError):
            return False
        sinks = None if sinks is None else sinks.view(1, 4, 1, 1)
        ours = scores.capped(*operands, sinks, cap or 1e4, 0.0, 0.4).transpose(1, 2)
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-5)
