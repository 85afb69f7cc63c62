"""Transformers' scans and short convolutions, and their kernels from `fla`, `mamba_ssm` and others.

No mode sees a call of a kernel, so the model's file gets a function in the place of each. Within a
split model that hands the kernel, or its fallback, plain tensors. They are whole, unless the
function is one that we know.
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
from fused_gather._dtensor.specs import map_tensors
from fused_gather._models import scope
from fused_gather._models.engine import inputs, shards
from fused_gather._models.engine.grid import Grid
from fused_gather._models.rules import scans
from fused_gather._models.rules.scans import Scan
from fused_gather._patches.changes import Wrap
from fused_gather._torch import names

_PACKAGES = "fla", "causal_conv1d", "mamba_ssm", "mlstm_kernels"
_DELTA = dict.fromkeys(("query", "key", "value", "g", "beta"), 2) | {"initial_state": 1}
_STEP = {"state": 1, "hidden_states": 1, "dt": 1, "A": 0, "D": 0, "dt_bias": 0, "z": 1}
_OF_A_STEP = "state hidden_states dt A B C D"
_SCANS = {
    **dict.fromkeys(
        [
            f"{prefix}{kind}_{name}"
            for prefix, name in [("torch_", "gated_delta_rule"), ("", "kimi_delta_attention")]
            for kind in ("chunk", "recurrent")
        ],
        Scan("query key value g beta", "value", _DELTA, (2, 1)),
    ),
    "mamba2_chunk_scan": Scan(
        "hidden_states dt A B C",
        "hidden_states",
        dict.fromkeys(("hidden_states", "dt", "B", "C", "z"), 2)
        | {"A": 0, "D": 0, "dt_bias": 0, "initial_states": 1},
        (2, 1),
    ),
    "mamba_selective_scan": Scan(
        "hidden_states dt A B C",
        "hidden_states",
        {"hidden_states": 1, "dt": 1, "z": 1, "A": 0, "D": 0, "delta_bias": 0},
        (1, 1),
    ),
    "mamba2_selective_state_update": Scan(
        _OF_A_STEP, "hidden_states", _STEP | {"B": 1, "C": 1}, (1,), "state"
    ),
    "mamba_selective_state_update": Scan(_OF_A_STEP, "hidden_states", _STEP, (1,), "state"),
    "causal_conv1d_update": Scan(
        "hidden_states conv_state weight bias",
        "hidden_states",
        {"hidden_states": 1, "conv_state": 1, "weight": 0, "bias": 0},
        (1,),
        "conv_state",
    ),
}
# Each is most of a mixer in one kernel. Its None has the model call the parts.
_FUSED = "mamba2_split_conv1d_scan_combined", "mamba_inner_fn"
_CONVOLUTION = "causal_conv1d_fn"


def give_plain_tensors(model: nn.Module) -> None:
    for source in {type(each).__module__ for each in model.modules()} & sys.modules.keys():
        for name, value in list(vars(sys.modules[source]).items()):
            # The `kernels` package turns such a function into a module of a class of its own.
            is_layer = isinstance(value, nn.Module)
            function = type(value).forward if is_layer else value
            is_known = name in (*_SCANS, *_FUSED, _CONVOLUTION) and _has_a_fallback(function)
            if is_known or _calls_a_kernel(function):
                target = f"{source}:{name}" + ".__class__.forward" * is_layer
                parameters = ", ".join(inspect.signature(inspect.unwrap(function)).parameters)
                run = functools.partial(_run, name, is_known, is_layer)
                _patches.add_for_library(Wrap(target, parameters, run))
    for module in model.modules():  # where older versions of transformers keep them
        for name, value in list(vars(module).items()):
            if _calls_a_kernel(value):
                setattr(module, name, functools.partial(_run, name, False, False, value))


def _within(function: Any, depth: int = 3) -> list[Any]:
    """It, and the functions in its closure."""
    if not inspect.isfunction(function) or depth == 0:
        return []
    cells = [each for each in function.__closure__ or () if each != types.CellType()]  # not empty
    return [function, *(x for each in cells for x in _within(each.cell_contents, depth - 1))]


def _calls_a_kernel(function: Any) -> bool:
    return any((x.__module__ or "").partition(".")[0] in _PACKAGES for x in _within(function))


def _has_a_fallback(function: Any) -> bool:
    return any("torch_function" in each.__code__.co_freevars for each in _within(function))


def _run(
    name: str, is_known: bool, is_layer: bool, kernel: Any, /, *args: Any, **kwargs: Any
) -> Any:
    # A layer of `kernels` calls its own `forward` again.
    if (grid := scope.active_grid()) is None or not names.are_functions_seen():
        return kernel(*args, **kwargs)
    if is_layer:
        kernel, args = functools.partial(kernel, args[0]), args[1:]
    if is_known and name in _FUSED:
        return None
    result = NotImplemented
    if is_known and name == _CONVOLUTION:
        result = inputs.unseen(functools.partial(scans.convolve, grid, kernel, *args, **kwargs))
    elif is_known:
        result = inputs.unseen(scans.run, grid, _SCANS[name], kernel, args, kwargs)
    return (
        _on_wholes(grid, "update" in name, kernel, args, kwargs)
        if result is NotImplemented
        else result
    )


def _on_wholes(grid: Grid, writes: bool, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    gathered: list[tuple[Tensor, Tensor]] = []

    def convert(tensor: Tensor) -> Tensor:
        whole = inputs.unseen(shards.whole, tensor, grid)
        if shards.is_split(tensor):
            shards.log_gather("a kernel that reads its memory")
            gathered.append((tensor, whole))
        return whole

    options = {key: map_tensors(convert, value) for key, value in kwargs.items()}
    result = scans.call(kernel, map_tensors(convert, args), options)
    if writes:  # to a state of the cache, with no sign that autograd could see
        with torch.no_grad():
            for tensor, whole in gathered:
                tensor.copy_(whole)
    return result
