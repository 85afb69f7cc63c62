"""Has the ranks compare their replays of CUDA graphs, as they do their calls."""

import functools
import weakref
from typing import Any

import torch

from fused_gather._native import native
from fused_gather._torch import TORCH_VERSION, first_use

# The calls of ours that each graph holds, if any.
_captures: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def watch() -> None:
    """From a group's first call on a GPU, which may itself be captured."""
    if TORCH_VERSION < (2, 16):
        first_use.of("gpu_call")
    else:
        _register_hooks()
    if torch.cuda.is_current_stream_capturing():
        native.Capture.begin(keeps_open_one=True)


def begin_capture(graph: Any) -> None:
    native.Capture.begin(keeps_open_one=False)


def end_capture(graph: Any) -> None:
    _captures[graph] = native.Capture.end()


def note_replay(graph: Any) -> None:
    if capture := _captures.get(graph):
        capture.note_replay()


@functools.cache
def _register_hooks() -> None:
    torch.cuda.graphs.register_graph_capture_start_hook(begin_capture)
    torch.cuda.graphs.register_graph_capture_end_hook(_end_capture_and_hook)


def _end_capture_and_hook(graph: Any) -> None:
    """Torch drops the errors of a hook for all graphs, but not those of one graph's."""
    if graph not in _captures:
        graph.register_replay_start_hook(note_replay)
    end_capture(graph)
