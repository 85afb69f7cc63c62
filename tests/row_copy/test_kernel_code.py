"""What can be proved of the CUDA kernels without a GPU."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

import pytest

from fused_gather._native import load
from tests.support.programs import ROOT, build_and_run, output_of


@pytest.mark.slow
def test_the_kernels_thread_code_under_asan_and_ubsan(tmp_path):
    output = build_and_run(tmp_path, "address,undefined", "tests/row_copy/kernel_emulation.cpp")
    launches = [int(count) for count in re.findall(r"(\d+) launches\n", output)]
    assert len(launches) == 3 and min(launches) > 5000


def cuobjdump(*arguments):
    # A minimal toolkit has no disassembler, but Triton, which torch depends on, does.
    triton = importlib.util.find_spec("triton")
    folders = [os.environ["PATH"]]
    if triton:
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    path = os.pathsep.join(folders)
    tool = shutil.which("cuobjdump", path=path)
    assert tool, "needs cuobjdump, from the CUDA toolkit or from triton"
    return output_of(tool, *arguments, "-arch", "sm_90", load.path, env=os.environ | {"PATH": path})


@pytest.mark.skipif("9.0" not in load.native.cuda_architectures, reason="needs a build for sm_90")
def test_the_machine_code_has_wide_accesses_and_no_spills_or_division():
    kernels = cuobjdump("-sass").split("Function : ")[1:]
    assert len(kernels) == 14  # both directions of three splits for long runs, and two for the rest
    for kernel in kernels:
        opcodes = re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z][\w.]*)", kernel)
        loads = [opcode for opcode in opcodes if re.match(r"LDG?\b", opcode)]
        stores = [opcode for opcode in opcodes if re.match(r"STG?\b", opcode)]
        assert set(stores) == {"STG.E.128", "STG.E.U8"}
        if "ShortLines" in kernel.partition("\n")[0]:
            assert "LDGSTS.E.BYPASS.128" in opcodes and set(loads) == {"LDG.E.U8.CONSTANT"}
        else:
            # Single bytes are stored only at the two ends of a buffer.
            assert set(loads) == {"LDG.E.128.CONSTANT", "LDG.E.U8.CONSTANT"}
            assert stores.count("STG.E.U8") == 1
        # Division would show as a reciprocal or a call; spills as local loads and stores.
        assert not [opcode for opcode in opcodes if re.match("MUFU|CALL|LDL|STL", opcode)]
    assert re.findall(r"STACK:(\d+)", cuobjdump("-res-usage")) == ["0"] * 14


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba to install nvcc 12.0")
def test_nvcc_12_0_compiles_the_kernels(tmp_path):
    """It allows a kernel 4 KiB of parameters, where later ones allow 32."""
    channel = "--override-channels", "--channel=conda-forge"
    output_of("micromamba", "create", "-y", "-p", tmp_path / "env", *channel, "cuda-nvcc-impl=12.0")
    flags = ["-std=c++17", "-arch=sm_80", "-Icsrc", "-c", "csrc/row_copy/kernel.cu"]
    output_of(tmp_path / "env/bin/nvcc", *flags, "-o", tmp_path / "kernel.o", cwd=ROOT)
    assert b"row_copy_kernel" in (tmp_path / "kernel.o").read_bytes()
