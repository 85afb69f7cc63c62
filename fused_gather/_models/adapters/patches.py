"""Every change that a split makes to another library, once the program imports that."""

import functools
from typing import Any

import wrapt

from fused_gather import _patches
from fused_gather._models import saving
from fused_gather._models.adapters import trl, versions
from fused_gather._models.adapters.accelerate import preparing
from fused_gather._models.adapters.transformers import attention, flash, masks, trainer
from fused_gather._patches.changes import Change, Entries, Rebind, Wrap
from fused_gather._torch import Unsupported

_ACCELERATOR, _TRAINER = "accelerate.accelerator:Accelerator", "transformers.trainer:Trainer"
_OPERATIONS = "accelerate.utils.operations"

# Each only passes its call on, unless that concerns a split model. See docs/patches.md.
# fmt: off
PATCHES: list[Change] = [
    Wrap(f"{_ACCELERATOR}.prepare", "self, args, ...", preparing.prepare),
    Wrap(f"{_ACCELERATOR}.prepare_model", "self, model, ...", preparing.prepare_model),
    Wrap(f"{_OPERATIONS}:_gpu_gather", "tensor", preparing.gather),
    Wrap(f"{_OPERATIONS}:_gpu_gather_object", "object", preparing.gather_objects),
    Wrap(f"{_TRAINER}.create_accelerator_and_postprocess", "self", trainer.after_accelerator),
    Wrap(f"{_TRAINER}.train", "self, ...", trainer.train),
    Wrap(f"{_TRAINER}._get_dataloader", "self, ...", trainer.make_loader),
    Entries("transformers.masking_utils:AttentionMaskInterface._global_mapping",
            {"sdpa": masks.for_sdpa, "eager": masks.for_eager, "flex_attention": masks.for_flex}),
    Wrap("transformers.masking_utils:find_packed_sequence_indices", "position_ids",
         masks.find_documents),
    Wrap("transformers.modeling_utils:AttentionInterface.get_interface",
         "self, attn_implementation, default", attention.choose),
    Wrap("transformers.integrations.sdpa_attention:use_gqa_in_sdpa", "attention_mask, key, ...",
         attention.keeps_groups),
    Rebind("transformers.modeling_flash_attention_utils:_flash_attention_forward",
           "query_states, key_states, value_states, attention_mask, query_length, is_causal, "
           "dropout, position_ids, ...", flash.attend),
    Wrap("torch.autograd.graph:saved_tensors_hooks.__enter__", "self", saving.enter),
    Rebind("trl.trainer.utils:hash_module", "module", trl.hash_weights),
    Wrap("trl.kernels.chunked_logprob:ChunkedLogProbFunction.apply", "args, kwargs", trl.score),
]
# fmt: on


@functools.cache
def watch_imports() -> None:
    """Importing a trainer takes seconds, which only its users should pay."""
    for change in PATCHES:
        hook = functools.partial(_add, change)
        wrapt.register_post_import_hook(hook, change.target.partition(":")[0])


def _add(change: Change, _: Any) -> None:
    try:
        _patches.add_for_library(change)
    except Unsupported:
        versions.unpatched.append(change.target)
