"""A stand-in for a GPU. Torch's CUDA dispatch, Inductor, Triton and our launch code run on it.

Its kernels do nothing, so it checks no value and no GPU time. It shows crashes and counts.
"""

import collections
import ctypes

# Launches, those of our kernel among them, copies and fills, waits of the host for the GPU,
# compiled kernels that were loaded, and cuDNN's plans.
_COUNTERS = "launches", "own_launches", "copies", "waits", "modules", "plans"
_process = ctypes.CDLL(None)


def is_active() -> bool:
    return hasattr(_process, "stand_in_launches")


def counts() -> collections.Counter[str]:
    """Since the process began. Subtract two for what lies between them."""
    return collections.Counter(
        {name: ctypes.c_long.in_dll(_process, f"stand_in_{name}").value for name in _COUNTERS}
    )
