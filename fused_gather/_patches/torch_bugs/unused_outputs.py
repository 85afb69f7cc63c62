"""A compiled function's DTensor that the loss does not use, such as a model's logits.

Autograd gives it plain zeros of the whole's size as its gradient, which the graph refuses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._torch import compiler


def give_them_gradients(
    original: Callable[..., Any], wrapper: Any, function: Any, config: Any, *, runtime_metadata: Any
) -> Any:
    tangents = runtime_metadata.subclass_tangent_meta if wrapper.trace_joint else []
    kinds = [getattr(each, "original_subclass_type", None) for each in tangents]
    if len(kinds) < 2 or DTensor not in kinds:
        return original(wrapper, function, config, runtime_metadata=runtime_metadata)

    def run(*args: Any) -> Any:
        outputs = function(*args)
        linked = iter(_Linked.apply(*filter(_is_learned, outputs)))
        return tuple(next(linked) if _is_learned(each) else each for each in outputs)

    compiler.never_compile(run)
    return original(wrapper, run, config, runtime_metadata=runtime_metadata)


def _is_learned(output: Any) -> bool:
    return isinstance(output, Tensor) and output.grad_fn is not None


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.shards = [
            (x._spec, x._local_tensor.shape, x.device) if isinstance(x, DTensor) else None
            for x in outputs
        ]
        return tuple(each.detach() for each in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        pairs = zip(grads, ctx.shards, strict=True)
        return tuple(_zeros(*shard) if grad is None and shard else grad for grad, shard in pairs)


def _zeros(spec: Any, shape: torch.Size, device: torch.device) -> DTensor:
    local = torch.zeros(shape, dtype=spec.tensor_meta.dtype, device=device)
    return specs.wrap(local, spec.mesh, specs.without_terms(spec.placements), spec.shape)
