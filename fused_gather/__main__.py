"""python -m fused_gather demo | info"""

import argparse
import platform

import torch
import torch.distributed as dist

import fused_gather
from fused_gather import _build, _demo, _library


def info() -> None:
    native = _library.native
    gpus = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count())
    ]
    facts = {
        "fused_gather": fused_gather.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
        "backends": ", ".join(name for name in ("gloo", "nccl") if dist.is_backend_available(name)),
        "build": _library.path,
        "CUDA architectures": native.cuda_architectures or "none (CPU-only build)",
        "nvcc": _build.find_nvcc() or "none for this torch",
        "GPUs": ", ".join(gpus) or "none",
        "transport": native.transport_setting(),
        "check": "on" if native.check_setting() else "off",
    }
    for name, value in facts.items():
        print(f"{name + ':':<20}{value}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_gather")
    commands = parser.add_subparsers(required=True, metavar="command")
    demo_help = "compile the reference model on 2 ranks (or torchrun's), stock beside fused"
    commands.add_parser("demo", help=demo_help).set_defaults(run=_demo.main)
    commands.add_parser("info", help="print what a bug report needs").set_defaults(run=info)
    parser.parse_args().run()


if __name__ == "__main__":
    main()
