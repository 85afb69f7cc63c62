"""A mask of attention that is known by each query's span of keys, and has no memory."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from fused_gather._collectives.attention import tiles
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.specs import map_tensors
from fused_gather._torch import compiler, names


class Described(Tensor):
    """Attention's rule reads the description. Any op gets the mask itself."""

    # As `Limits` has them.
    bounds: Tensor
    labels: Tensor
    # Whether no query sees a later key.
    is_causal: bool
    # The mask, once it is built. Aliases share this list.
    built: list[Tensor]

    @property
    def is_pending(self) -> bool:
        """Once it is built, the model may have written to it."""
        return not self.built

    @property
    def whole(self) -> Tensor:
        return self.built[0]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Described({list(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        inner = ["bounds", "labels"] + ["whole"] * len(self.built)
        return inner, (self.is_causal, self.dtype, self.device, self.is_pending)

    @staticmethod
    def __tensor_unflatten__(inner: Any, state: Any, shape: Any, strides: Any) -> "Described":
        mask = names.make_wrapper(Described, shape, strides, dtype=state[1], device=state[2])
        names.hide_pointer(mask)
        mask.bounds, mask.labels, mask.is_causal = inner["bounds"], inner["labels"], state[0]
        mask.built = [inner["whole"]] if "whole" in inner else []
        return mask

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.bounds.shape, self.__tensor_flatten__()))

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A checkpoint detaches its inputs.
        if op is torch.ops.aten.detach.default:
            mask = args[0]
            alias = described(mask.bounds, mask.labels, mask.is_causal, mask.dtype, mask.device)
            alias.built = mask.built
            return alias
        options = {key: map_tensors(_built, each) for key, each in (kwargs or {}).items()}
        return op(*map_tensors(_built, args), **options)


def described(
    bounds: Tensor, labels: Tensor, is_causal: bool, dtype: torch.dtype, device: torch.device
) -> Described:
    """With a floating-point dtype it stands for a mask that is added to the scores."""
    shape = bounds.size(0), 1, bounds.size(2), labels.size(1)
    inner = {"bounds": bounds, "labels": labels}
    return Described.__tensor_unflatten__(inner, (is_causal, dtype, device), shape, None)


def build(bounds: Tensor, labels: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    is_seen = tiles.mask_of(bounds, labels, torch.arange(labels.size(1), device=device))[:, None]
    if dtype == torch.bool:
        return is_seen
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill(~is_seen, torch.finfo(dtype).min)


def _built(mask: Any) -> Tensor:
    if type(mask) is not Described:
        return mask
    if mask.built:
        return mask.whole
    fallback.say_once("builds a mask of length by length, since the model's own code reads it")
    if type(mask.bounds) is not Tensor:  # a trace, whose inputs must stay as they were
        whole = build(mask.bounds, mask.labels, mask.dtype, mask.device)
        vars(whole.untyped_storage())["is_of_a_mask"] = True
        return whole
    with names.disable_current_modes():
        mask.built.append(build(mask.bounds, mask.labels, mask.dtype, mask.device))
    return mask.whole


def is_described(mask: Any) -> bool:
    return type(mask) is Described and mask.is_pending


def check_write(target: Any) -> None:
    """In a trace each read builds the mask anew. Dynamo leaves code that raises to eager mode."""
    if not isinstance(target, Tensor) or isinstance(target, DTensor):
        return
    if type(target) is Described or compiler.ask(_is_of_a_mask, target):
        raise NotImplementedError(
            "compiled code writes to a long attention mask, which a split model does not build; "
            "write to its clone(), or compile without fullgraph=True"
        )


def _is_of_a_mask(node: fx.Node) -> bool:
    value = node.meta["example_value"]
    is_dense = value.layout == torch.strided
    return is_dense and hasattr(value.untyped_storage(), "is_of_a_mask")
