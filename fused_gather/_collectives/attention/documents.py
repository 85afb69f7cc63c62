"""Brings the bounds of packed documents to the host, which plans the kernel's calls by them."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# A model passes the same tensor in each layer, and each copy from a GPU would wait for it.
_copies = WeakTensorKeyDictionary()


def on_host(documents: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not documents.is_cuda or documents.is_inference():
        return _bounds(documents)
    if _copies.get(documents, (None,))[0] != documents._version:
        with torch.inference_mode(False):
            _copies[documents] = documents._version, _bounds(documents)
    return _copies[documents][1]


@torch.library.custom_op(
    "fused_gather::_documents_on_host", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _bounds(documents: Tensor) -> Tensor:
    """As [batch, 2, positions]: where each position's document starts, and where the next does."""
    copy = documents.to("cpu", torch.int64).contiguous()
    if (falls := copy.diff() < 0).any():
        row, at = falls.nonzero()[0].tolist()
        raise ValueError(
            f"documents falls from {copy[row, at]} to {copy[row, at + 1]} at [{row}, {at + 1}]; "
            "number each row's documents in order, as (position_ids == 0).cumsum(1) does"
        )
    return torch.stack([torch.searchsorted(copy, copy, right=x) for x in (False, True)], 1)


@_bounds.register_fake
def _empty(documents: Tensor) -> Tensor:
    return torch.empty(documents.size(0), 2, documents.size(1), dtype=torch.int64, device="cpu")
