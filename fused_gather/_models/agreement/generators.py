"""Dropout on a whole tensor, a random mask and sampling must draw the same on every rank."""

import pickle
import random

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._models.agreement.hosts import Hosts


def states(mesh: DeviceMesh) -> bytes:
    """Of Python's, NumPy's and torch's global generators. The host holds a GPU's too."""
    owners = [torch] if mesh.device_type == "cpu" else [torch, torch.cuda]
    of_torch = [each.get_rng_state().numpy().tobytes() for each in owners]
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), of_torch))


def take_first(own: bytes, hosts: Hosts) -> None:
    of_python, of_numpy, of_torch = pickle.loads(hosts.exchange(own)[0])
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    for owner, state in zip([torch, torch.cuda], of_torch, strict=False):
        owner.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
