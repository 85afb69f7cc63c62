"""Exact-size collectives for unevenly sharded tensors, in eager mode and under torch.compile."""

from fused_gather._collectives.all_to_all import all_to_all_ragged, all_to_all_unpad
from fused_gather._collectives.attention import attention
from fused_gather._collectives.gather import gather_ragged, gather_unpad, take_shard
from fused_gather._collectives.matmul import gather_matmul, matmul_reduce_scatter
from fused_gather._collectives.reduce_scatter import reduce_scatter_ragged, reduce_scatter_unpad
from fused_gather._evaluation import gather_batch, gather_samples
from fused_gather._models import context_parallel, tensor_parallel
from fused_gather._switch import disable, enable, enabled, is_enabled

__version__ = "0.1.0"

__all__ = [
    "all_to_all_ragged",
    "all_to_all_unpad",
    "attention",
    "context_parallel",
    "disable",
    "enable",
    "enabled",
    "gather_batch",
    "gather_matmul",
    "gather_ragged",
    "gather_samples",
    "gather_unpad",
    "is_enabled",
    "matmul_reduce_scatter",
    "reduce_scatter_ragged",
    "reduce_scatter_unpad",
    "take_shard",
    "tensor_parallel",
]
