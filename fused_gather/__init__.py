"""Exact-size collectives for unevenly sharded tensors, in eager mode and under torch.compile."""

from fused_gather._collectives import (
    gather_ragged,
    gather_unpad,
    reduce_scatter_ragged,
    reduce_scatter_unpad,
    take_shard,
)
from fused_gather._dtensor.switch import disable, enable, enabled, is_enabled

__version__ = "0.1.0"

__all__ = [
    "disable",
    "enable",
    "enabled",
    "gather_ragged",
    "gather_unpad",
    "is_enabled",
    "reduce_scatter_ragged",
    "reduce_scatter_unpad",
    "take_shard",
]
