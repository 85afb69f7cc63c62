"""The two ways to split a transformers Llama without fused_gather."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers.distributed import DistributedConfig


def by_transformers(model: Any, mesh: DeviceMesh) -> Any:
    """What `from_pretrained(..., tp_plan="auto")` does to a model."""
    options, _, meshes = model.prepare_distribute_model(DistributedConfig(tp_size=mesh.size()))
    return model.maybe_distribute_model(model, options, meshes)


def by_sequence_parallelism(model: Any, mesh: DeviceMesh) -> Any:
    """Torch's own styles. The model takes its positions from a shape, so shards stay DTensors."""
    sequence, whole = Shard(1), Replicate()
    kept: dict[str, Any] = {"output_layouts": sequence, "use_local_output": False}
    block = {
        "*_layernorm": SequenceParallel(),
        "self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": sequence},
            desired_input_kwarg_layouts={"hidden_states": whole},
        ),
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(**kept),
        "mlp": PrepareModuleInput(input_layouts=sequence, desired_input_layouts=whole),
        "mlp.[gu]*_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(**kept),
    }
    plan = {f"model.layers.*.{name}": style for name, style in block.items()} | {
        "model.embed_tokens": RowwiseParallel(input_layouts=whole, **kept),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=sequence, output_layouts=whole),
    }
    return parallelize_module(model, mesh, plan)


def assume_one_document() -> None:
    """Transformers reads the positions, and in the stand-in's garbage would find packed ones."""
    from transformers import masking_utils

    masking_utils.find_packed_sequence_indices = lambda position_ids: None
