"""The checks that Python needs before it can trace a call. The kernels have the rest."""

import torch
from torch.distributed.tensor import DTensor


def refuse_dtensor(tensor: torch.Tensor) -> None:
    if isinstance(tensor, DTensor):
        raise TypeError(
            f"expected a plain tensor, but got a DTensor with placements {tensor.placements}; "
            "pass its to_local(), or call fused_gather.enable() and use redistribute()"
        )


def check_dim(tensor: torch.Tensor, dim: int) -> None:
    ndim = tensor.dim()
    if ndim == 0:
        raise ValueError(f"a 0-d tensor has no dim {dim}; add one with unsqueeze(0)")
    if not -ndim <= dim < ndim:
        raise ValueError(
            f"dim {dim} is out of range for shape {list(tensor.shape)}; "
            f"use a dim from {-ndim} to {ndim - 1}"
        )
