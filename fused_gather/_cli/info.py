"""Prints what a bug report needs."""

import contextlib
import platform

import torch
import torch.distributed as dist

import fused_gather
from fused_gather import _patches
from fused_gather._native import build, load, native
from fused_gather._torch import Unsupported


def main() -> None:
    gpus = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count())
    ]
    facts = {
        "fused_gather": fused_gather.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
        "backends": ", ".join(name for name in ("gloo", "nccl") if dist.is_backend_available(name)),
        "build": load.path,
        "CUDA architectures": native.cuda_architectures or f"none ({load.why_no_kernel})",
        "nvcc": build.find_nvcc() or "none for this torch",
        "GPUs": ", ".join(gpus) or "none",
        "transport": native.transport_setting(),
        "check": "on" if native.check_setting() else "off",
    }
    for name, value in facts.items():
        print(f"{name + ':':<20}{value}")

    with contextlib.suppress(Unsupported):  # the list says why
        fused_gather.enable(keep_sharded=True, exchange_sizes=True)
    print("patches, with every option of enable() on:")
    for patch in _patches.PATCHES:
        print(f"  {patch.feature:<16}{patch.change.target}: {_patches.state_of(patch)}")
    fused_gather.disable()
