"""What runs around the `forward` of a split model's modules."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from fused_gather import _patches, _switch
from fused_gather._models import layers, shards
from fused_gather._models.agreement import Agreement
from fused_gather._models.scope import ModelScope
from fused_gather._torch import names

# Called as role(mesh, module, forward, *args, **kwargs), in the scope.
Role = Callable[..., Any]


@dataclasses.dataclass
class Entry:
    """The outermost call enters the scope, and hands back whole tensors."""

    scope: ModelScope
    role: Role | None
    agreement: Agreement
    # Whether the module is right without this entry, and so once it has been pickled.
    can_be_left_out: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle takes our `forward` for the class's own, so what it loads is an unsplit model."""
        if not self.can_be_left_out:
            raise TypeError(
                f"this split {type(self.agreement.model).__name__} cannot be pickled, since it "
                "would not run once loaded; call save_pretrained on all ranks, or save its "
                "state_dict() with torch.distributed.checkpoint"
            )
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "Entry":
        return dataclasses.replace(self, agreement=copy.deepcopy(self.agreement, memo))

    def forward(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.role is not None:
            forward = functools.partial(self.role, self.scope.mesh, module, forward)
        if self.scope.is_entered():
            return forward(*args, **kwargs)
        if not _switch.is_enabled():
            raise RuntimeError(
                f"this {type(module).__name__} is split over ranks, but fused_gather is disabled; "
                "call fused_gather.enable() before you run it"
            )
        if torch.compiler.is_compiling():
            _apply_patches()
        self.agreement.before_call(module, args, kwargs)
        result = self.scope.run(forward, *args, **kwargs)
        has_loss = module.training and kwargs.get("labels") is not None
        return _made_whole(result, _logits_of(result) if has_loss else None)


@torch.compiler.assume_constant_result
def _apply_patches() -> None:
    _patches.apply_for("split_model")


def _logits_of(result: Any) -> Any:
    if isinstance(result, tuple):
        return result[1] if len(result) > 1 and getattr(result[0], "ndim", None) == 0 else None
    return result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)


def _made_whole(result: Any, kept: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, DTensor):
            return leaf if kept is not None and leaf is kept else shards.whole(leaf)
        if dataclasses.is_dataclass(leaf):
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, _made_whole(getattr(leaf, field.name), kept))
        return leaf

    return names.pytree.tree_map(convert, result)


def _on_states(convert: Any, keywords: tuple[str, ...], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Converts the hidden states among a module's arguments: the first, or those named so."""

    def of(value: Any) -> Any:
        is_state = isinstance(value, Tensor) and value.is_floating_point() and value.dim() >= 2
        return convert(value) if is_state else value

    args = (of(args[0]), *args[1:]) if args else args
    return args, {key: of(value) if key in keywords else value for key, value in kwargs.items()}


_STATES = "hidden_states", "x"


def split_sequence(
    keywords: tuple[str, ...], mesh: DeviceMesh, _: Any, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A block under `context_parallel`."""

    def split(state: Tensor) -> Tensor:
        if state.dim() != 3 or state.size(1) == 1 or shards.dim_of(state) == 1:
            return state
        return shards.join(shards.own(state, 1, mesh), 1, state.size(1), mesh)

    args, kwargs = _on_states(split, (*_STATES, *keywords), args, kwargs)
    return forward(*args, **kwargs)


def gather_for_columns(
    ahead: tuple[str, ...],
    mesh: DeviceMesh,
    module: Any,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A module with several column-split layers, which thus share one gather. The results of those
    named in `ahead` are needed whole."""

    def gather(state: Any) -> Tensor:
        if not isinstance(state, DTensor):
            state = DTensor.from_local(state, mesh, run_check=False)
        state = state.redistribute(mesh, [Replicate()])
        found = [base_layer(getattr(module, name)) for name in ahead]
        found = [x for x in found if _is_ready(x.weight, state)]
        if found:
            layers.multiply_ahead(mesh, state, found)
        return state

    args, kwargs = _on_states(gather, _STATES, args, kwargs)
    return forward(*args, **kwargs)


def _is_ready(weight: Any, state: DTensor) -> bool:
    """FSDP2 may have yet to gather it."""
    is_ours = shards.dim_of(weight) == 0 and weight.device_mesh == state.device_mesh
    return is_ours and weight.size(1) == state.size(-1) and weight.dtype == state.dtype


def gather_for_router(_: Any, __: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The parent of a layer of experts under `tensor_parallel`, where any token may go anywhere."""
    args, kwargs = _on_states(shards.whole, _STATES, args, kwargs)
    return forward(*args, **kwargs)


def base_layer(module: Any) -> Any:
    """The layer itself, within peft's wrapper if it has one."""
    return getattr(module, "base_layer", module)
