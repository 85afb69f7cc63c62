"""Prints what a bug report needs."""

import platform

import torch
import torch.distributed as dist

import fused_gather
from fused_gather._native import build, load, native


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
