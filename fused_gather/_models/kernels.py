"""The kernels of `fla`, `causal_conv1d` and `mamba_ssm`, which read their tensors' memory.

No mode sees a call of one, and transformers makes it whenever the package is installed. So the
model's module gets a function that hands the kernel whole, plain tensors within a split model.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fused_gather import _patches
from fused_gather._dtensor.scope import map_tensors
from fused_gather._models import scope
from fused_gather._models.engine import inputs, shards
from fused_gather._patches.changes import Wrap

_PACKAGES = "fla", "causal_conv1d", "mamba_ssm", "mlstm_kernels"


def give_plain_tensors(model: nn.Module) -> None:
    for source in {type(each).__module__ for each in model.modules()} & sys.modules.keys():
        for name, value in list(vars(sys.modules[source]).items()):
            # The `kernels` package turns such a function into a module of a class of its own.
            is_layer = isinstance(value, nn.Module)
            function = type(value).forward if is_layer else value
            if _calls_a_kernel(function):
                target = f"{source}:{name}" + ".__class__.forward" * is_layer
                parameters = ", ".join(inspect.signature(inspect.unwrap(function)).parameters)
                _patches.add_for_library(Wrap(target, parameters, _replacement(name)))
    for module in model.modules():  # where older versions of transformers keep them
        for name, value in list(vars(module).items()):
            if _calls_a_kernel(value):
                setattr(module, name, functools.partial(_replacement(name), value))


def _calls_a_kernel(function: Any, depth: int = 3) -> bool:
    """It is one, or holds one in its closure."""
    if not inspect.isfunction(function) or depth == 0:
        return False
    cells = [each for each in function.__closure__ or () if each != types.CellType()]  # not empty
    is_one = (function.__module__ or "").partition(".")[0] in _PACKAGES
    return is_one or any(_calls_a_kernel(each.cell_contents, depth - 1) for each in cells)


def _replacement(name: str) -> Callable[..., Any]:
    return functools.partial(_run, "update" in name)


def _run(writes: bool, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (grid := scope.active_grid()) is None:
        return kernel(*args, **kwargs)
    gathered: list[tuple[Tensor, Tensor]] = []

    def convert(tensor: Tensor) -> Tensor:
        whole = inputs.unseen(shards.whole, tensor, grid)
        if shards.is_split(tensor):
            shards.log_gather("a kernel that reads its memory")
            gathered.append((tensor, whole))
        return whole

    options = {key: map_tensors(convert, value) for key, value in kwargs.items()}
    result = kernel(*map_tensors(convert, args), **options)
    if writes:  # to a state of the cache, with no sign that autograd could see
        with torch.no_grad():
            for tensor, whole in gathered:
                tensor.copy_(whole)
    return result
