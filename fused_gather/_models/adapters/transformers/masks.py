"""Transformers builds a mask from a few known functions. Here those give each query's span of keys.

A span is a pair of tensors, as [batch, queries]: the first key and one past the last. No value is
read on the way, so a trace follows it too, and one copy brings the result to the host.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fused_gather._collectives.attention import tiles
from fused_gather._dtensor.ops import fallback
from fused_gather._models import scope
from fused_gather._models.engine import inputs, masks
from fused_gather._models.engine.grid import is_long
from fused_gather._torch import compiler, names

_FAR = 2**40
Span = tuple[Tensor, Tensor]


class _Seen(NamedTuple):
    span: Span
    is_causal: bool = False
    # Each position's image, or -1. Within `span`, a query sees its own image and the `inner` span.
    images: Tensor | None = None
    inner: Any = None


def for_sdpa(original: Callable[..., Any], *args: Any, **given: Any) -> Any:
    needs_none = not args and _needs_none(given)
    # In a trace of torch 2.11 transformers takes itself for exported, and would build it.
    if needs_none and not compiler.is_exporting() and given["q_length"] == given["kv_length"]:
        return None
    if args or needs_none or (mask := _describe(given, torch.bool)) is None:
        return original(*args, **given)
    may_skip = given.get("allow_is_causal_skip", True), given.get("allow_is_bidirectional_skip")
    is_plain = not torch.compiler.is_compiling() and inputs.unseen(_is_plain, mask, *may_skip)
    return None if is_plain else mask


def for_eager(original: Callable[..., Any], *args: Any, **given: Any) -> Any:
    is_none = args or _needs_none({**given, "allow_is_causal_skip": False})
    mask = None if is_none else _describe(given, given.get("dtype", torch.float32))
    return original(*args, **given) if mask is None else mask


def for_flex(original: Callable[..., Any], *args: Any, **given: Any) -> Any:
    """The mask of `"sdpa"`, which attention.py takes in place of a `BlockMask`."""
    if args or scope.active_grid() is None:
        return original(*args, **given)
    from transformers.masking_utils import sdpa_mask

    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return for_sdpa(sdpa_mask, **{**given, **always})


def find_documents(original: Callable[..., Any], position_ids: Tensor) -> Any:
    """In a trace transformers takes any positions for packed ones, even its own `arange`."""
    is_ours = torch.compiler.is_dynamo_compiling() and scope.active_grid() is not None
    return None if is_ours and compiler.ask(_only_counts, position_ids) else original(position_ids)


def _only_counts(node: fx.Node) -> bool:
    origin, value = compiler.origin_of(node), node.meta["example_value"]
    if origin.target is not torch.arange or len(origin.args) > 2 or "step" in origin.kwargs:
        return False
    is_one_row = names.statically_known_true(origin.meta["example_value"].numel() == value.size(-1))
    return is_one_row and not value.is_inference() and _is_unwritten(node, origin)


def _is_unwritten(node: fx.Node, origin: fx.Node) -> bool:
    is_own = node.meta["example_value"]._version == 0
    return is_own and (node is origin or _is_unwritten(node.all_input_nodes[0], origin))


def _needs_none(given: dict[str, Any]) -> bool:
    """Transformers then builds nothing, and reads no value."""
    if scope.active_grid() is None:
        return False
    if given.get("attention_mask") is not None or given.get("local_size") is not None:
        return False
    name = _name_of(given.get("mask_function"))[0].removesuffix("_mask_function")
    return name in ("causal", "bidirectional") and bool(given.get(f"allow_is_{name}_skip"))


def _is_plain(mask: Any, may_be_causal: bool, may_be_full: bool) -> bool:
    """As transformers would find out."""
    (first, last, *inner), size = mask.bounds.unbind(1), mask.labels.size(1)
    if inner or first.any() or (mask.labels == tiles.HIDDEN).any():
        return False
    is_triangle = mask.is_causal and (last == torch.arange(size, device="cpu") + 1).all()
    return bool((may_be_causal and is_triangle) or (may_be_full and (last == size).all()))


def _describe(given: dict[str, Any], dtype: torch.dtype) -> Any:
    if scope.active_grid() is None or compiler.is_exporting():
        return None
    offsets = [given.get("q_offset", 0), given.get("kv_offset", 0)]
    if "mask_function" not in given or not is_long(given.get("q_length", 0)):
        return None
    is_fresh = all([not isinstance(each, Tensor) and each == 0 for each in offsets])
    if not is_fresh or given["kv_length"] != given["q_length"]:
        mask = "keys that are not the queries' own"
    elif given.get("use_vmap") and torch.compiler.is_compiling():
        mask = "a model's own functions under torch.compile"  # whose values might not fit
    else:
        mask = inputs.unseen(_described, given, dtype)
    if isinstance(mask, str):
        _log(mask)
        return None
    return mask


@torch.compiler.assume_constant_result
def _log(what: str) -> None:
    fallback.say_once(f"builds a mask of length by length, since it cannot describe {what}")


def _described(given: dict[str, Any], dtype: torch.dtype) -> Any:
    """Or what stands in the way."""
    batch, size, function = given["batch_size"], given["q_length"], given["mask_function"]
    device, kept = torch.device(given["device"]), given.get("attention_mask")
    if kept is not None and kept.shape != (batch, size):
        return "a padding mask of another length"
    places, doubts = torch.arange(size, device=device).expand(batch, -1), []  # type: ignore[var-annotated]
    seen = _read(function, places, doubts, False)
    if isinstance(seen, str):
        return seen
    rows, labels = [each.clamp(0, size) for each in seen.span], torch.full_like(places, -1)
    if seen.images is not None:
        labels = seen.images.long().clamp_min(-1)
        rows += [*seen.inner, labels.masked_fill(labels < 0, tiles.HIDDEN - 1)]
    bounds = torch.stack(rows, 1)
    is_wrong = torch.stack([*doubts, _differs(function, bounds, labels)]).any()
    labels = labels if kept is None else labels.masked_fill(kept == 0, tiles.HIDDEN)
    table = torch.cat([bounds, labels[:, None], is_wrong.expand(batch, 1, size)], 1)
    if not torch.compiler.is_compiling() and (table := table.cpu())[0, -1, 0] == 1:
        return _name_of(function)[0]
    bounds, labels = _on_host(table)
    return masks.described(bounds, labels, seen.is_causal, dtype, device)


def _differs(function: Any, bounds: Tensor, labels: Tensor) -> Tensor:
    """On two rows, in case a function of that name has come to mean something else."""
    (batch, size), device, found = labels.shape, labels.device, []
    keys, batches = torch.arange(size, device=device), torch.arange(batch, device=device)
    for row in (size // 2, size - 1):
        is_seen = function(batches[:, None], keys.new_zeros(()), keys.new_full([1], row), keys)
        found.append(is_seen != tiles.mask_of(bounds.narrow(2, row, 1), labels, keys)[:, 0])
    return (found[0] | found[1]).any()


@torch.library.custom_op(
    "fused_gather::_mask_on_host", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _on_host(table: Tensor) -> tuple[Tensor, Tensor]:
    """The bounds, drawn as tight as the labels allow, and the labels."""
    *rows, labels, is_wrong = table.cpu().unbind(1)
    if is_wrong[0, 0] == 1:
        raise NotImplementedError(
            "this version of transformers asks for a mask that is not what its functions' names "
            "say; run the model without torch.compile, or install transformers 5.27"
        )
    (first, last), size = rows[:2], labels.size(1)
    if len(rows) > 2:
        ends = [_with_images(*each) for each in zip(*rows[2:], strict=True)]
        start, end, *rows[2:4] = torch.stack(ends, 1)
        first, last = first.maximum(start), last.minimum(end)
    is_kept = (labels != tiles.HIDDEN).int()
    first = first.maximum(is_kept.argmax(1, keepdim=True))
    last = last.minimum(size - is_kept.flip(1).argmax(1, keepdim=True))
    first = first.clamp_max(size)
    bounds = torch.stack([first, last.maximum(first), *rows[2:]], 1)
    return bounds, labels.clone(memory_format=torch.contiguous_format)


@_on_host.register_fake
def _empty(table: Tensor) -> tuple[Tensor, Tensor]:
    batch, count, size = table.shape
    return table.new_empty(batch, count - 2, size, device="cpu"), table.new_empty(
        batch, size, device="cpu"
    )


def _with_images(first: Tensor, last: Tensor, images: Tensor) -> Tensor:
    """The span from a query's first key to its last, and then a span that it sees whole."""
    places, has_image = torch.arange(len(images), device="cpu"), images >= 0
    _, index, counts = images.unique(return_inverse=True, return_counts=True)
    start, end = (
        torch.empty_like(counts).scatter_reduce(0, index, places, x, include_self=False)[index]
        for x in ("amin", "amax")
    )
    outer = torch.stack([first.minimum(start), last.maximum(end + 1)])
    inner = torch.stack([first, last])
    is_one_run = (end + 1 - start == counts[index]) & (start <= last) & (end >= first)
    outer = torch.where(has_image, outer, inner)
    return torch.cat([outer, torch.where(is_one_run, outer, inner)])


def _name_of(function: Any) -> tuple[str, dict[str, Any]]:
    """Of the function of transformers that is this one or made it, and what it holds."""
    if not inspect.isfunction(function):
        return f"a {type(function).__name__}", {}
    file, name, held = compiler.look_into(function)
    is_theirs = file.endswith("transformers/masking_utils.py")
    return name.split(".")[0] if is_theirs else f"the model's {name}", held


def _read(function: Any, places: Tensor, doubts: list[Tensor], is_remapped: bool) -> _Seen | str:
    """`doubts` gets a flag for each assumption about values, which is set if that fails."""
    (name, held), far = _name_of(function), torch.full_like(places, _FAR)
    if name == "or_masks" and len(held["mask_functions"]) == 2 and not is_remapped:
        (other, of_other), base = _name_of(held["mask_functions"][1]), held["mask_functions"][0]
        if other != "blockwise_overlay":
            return other
        seen = _read(base, places, doubts, False)
        if isinstance(seen, str) or seen.images is not None:
            return seen if isinstance(seen, str) else other
        images = of_other["block_sequence_ids"][:, : places.size(1)].expand_as(places)
        return _Seen((-far, far), False, images, seen.span)
    if name == "and_masks":
        seen = _Seen((-far, far))
        for each in held["mask_functions"]:
            seen = _common(seen, _read(each, places, doubts, is_remapped))
        return seen
    if name == "causal_mask_function":
        return _Seen((-far, places + 1), True)
    if name == "bidirectional_mask_function":
        return _Seen((-far, far))
    if name == "sliding_window_overlay":
        return _Seen((places - held["sliding_window"] + 1, far))
    if name == "sliding_window_bidirectional_overlay":
        return _Seen((places - held["sliding_window"], places + held["sliding_window"] + 1))
    if name == "chunked_overlay":
        first = places - (places - held["left_padding"][:, None]) % held["chunk_size"]
        return _Seen((first, first + held["chunk_size"]))
    if is_remapped:  # the rest read tensors by a position
        return name
    if name == "packed_sequence_mask_function":
        numbers = held["packed_sequence_mask"].expand_as(places).contiguous()
        doubts.append((numbers[:, 1:] < numbers[:, :-1]).any())
        first, last = (torch.searchsorted(numbers, numbers, right=x) for x in (False, True))
        return _Seen((first, last))
    if name == "remap_positions_for_packed_sequence":
        # Right within each document, to which transformers then limits it.
        positions = held["position_ids"].long().expand_as(places)
        seen = _read(held["mask_function"], positions, doubts, True)
        if isinstance(seen, str):
            return seen
        shift = places - positions
        return _Seen((seen.span[0] + shift, seen.span[1] + shift), seen.is_causal)
    return name


def _common(one: Any, other: Any) -> _Seen | str:
    if isinstance(one, str) or isinstance(other, str):
        return one if isinstance(one, str) else other
    if one.images is not None and other.images is not None:
        return "two sets of images"
    span = one.span[0].maximum(other.span[0]), one.span[1].minimum(other.span[1])
    rest = one if other.images is None else other
    return _Seen(span, one.is_causal or other.is_causal, rest.images, rest.inner)
