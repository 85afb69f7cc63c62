"""What programs may rely on. These lists may grow; nothing in them may change."""

import inspect

import pytest
import torch

import fused_gather

pytestmark = pytest.mark.core

SIGNATURES = {
    "gather_unpad": "(shard, dim, size, group=None, *, grad='sum', async_op=False, out=None)",
    "reduce_scatter_unpad": "(tensor, dim, group=None, *, op='sum', async_op=False, out=None)",
    "take_shard": "(tensor, dim, group=None)",
    "gather_ragged": (
        "(shard, dim, sizes=None, group=None, *, grad='sum', async_op=False, out=None, "
        "return_sizes=False)"
    ),
    "gather_batch": "(batch, group=None, *, pad_value=None, dst=None, interleave=False)",
    "gather_samples": "(samples, group=None, *, interleave=False, dst=None)",
    "reduce_scatter_ragged": (
        "(tensor, dim, sizes, group=None, *, op='sum', async_op=False, out=None)"
    ),
    "all_to_all_unpad": "(shard, gather_dim, size, scatter_dim, group=None, *, async_op=False)",
    "all_to_all_ragged": (
        "(shard, gather_dim, scatter_dim, send_sizes, recv_sizes=None, group=None, *, "
        "async_op=False, return_sizes=False)"
    ),
    "gather_matmul": "(shard, dim, size, weights, group=None, *, overlap=False)",
    "matmul_reduce_scatter": "(tensor, weight, dim, group=None, *, op='sum', overlap=False)",
    "attention": (
        "(query, key, value, size, group=None, *, key_size=None, attn_mask=None, dropout_p=0.0, "
        "is_causal=False, scale=None, attend=None, window=None, documents=None)"
    ),
    "context_parallel": "(model, mesh)",
    "tensor_parallel": "(model, mesh, plan=None)",
    "enable": "(*, exchange_sizes=False, keep_sharded=False)",
    "disable": "()",
    "is_enabled": "()",
    "enabled": "(*, exchange_sizes=False, keep_sharded=False)",
}
SCHEMAS = [
    "fused_gather::gather_unpad(Tensor shard, int dim, SymInt size, str group_name) -> Tensor"
]


def without_annotations(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_names_and_signatures():
    public = {name: value for name, value in vars(fused_gather).items() if name[0] != "_"}
    assert {name: without_annotations(value) for name, value in public.items()} == SIGNATURES
    assert sorted(fused_gather.__all__) == sorted(SIGNATURES)


def test_op_schemas():
    schemas = map(str, torch._C._jit_get_all_schemas())
    ours = [schema for schema in schemas if schema.startswith("fused_gather::")]
    assert [schema for schema in ours if not schema.startswith("fused_gather::_")] == SCHEMAS


def test_the_op_has_cpu_cuda_meta_and_autograd_kernels():
    for key in ("CPU", "CUDA", "Meta", "Autograd"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key("fused_gather::gather_unpad", key)
