"""Every use of torch's private names, and every patch of torch."""

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
SUPPORTED_TORCH = "2.11 to 2.16"


def unsupported(what: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"this feature of fused_gather supports torch {SUPPORTED_TORCH}, but in torch "
        f"{torch.__version__}, {what} {problem}. Nothing was changed; install a supported torch."
    )
