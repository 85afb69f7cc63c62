"""Torch's private names, and the means to patch them. It imports nothing else of ours."""

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
SUPPORTED_TORCH = "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)


class Unsupported(RuntimeError):
    """A private name of torch is not what we wrote for."""


def unsupported(what: str, problem: str) -> Unsupported:
    return Unsupported(
        f"this feature of fused_gather supports torch {SUPPORTED_TORCH}, but in torch "
        f"{torch.__version__}, {what} {problem}. Nothing was changed; install a supported torch."
    )
