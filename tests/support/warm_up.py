"""Imported by the server that CPU ranks fork from, which thus pays for their first compile."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork

import torch
import torch._inductor.config

# Inductor builds each kernel on its own, and clang can do that in two thirds of gcc's time.
if compiler := os.environ.get("RANKS_CXX"):
    torch._inductor.config.cpp.cxx = (compiler,)
with torch._inductor.config.patch({"cpp.simdlen": 1}):
    # With no gradient: autograd's threads would not survive a fork either.
    torch.compile(lambda x: (x @ x).softmax(0), dynamic=True)(torch.ones(3, 3))
torch.compiler.reset()
