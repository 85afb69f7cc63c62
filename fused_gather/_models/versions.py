"""Refuses a transformers that lacks a private name on which a split model relies."""

import sys

from torch import nn

_OLDEST = "5.22"


def require(module: nn.Module, name: str, purpose: str) -> None:
    if not hasattr(module, name):
        raise NotImplementedError(
            f"in transformers {sys.modules['transformers'].__version__}, {type(module).__name__} "
            f"has no {name}, which is needed to {purpose}; install transformers {_OLDEST} to 5.27"
        )
