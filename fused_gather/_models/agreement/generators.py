"""Dropout on a whole tensor, a random mask and sampling must draw the same on every rank."""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._models.agreement import inputs
from fused_gather._models.agreement.hosts import Hosts


def _states(mesh: DeviceMesh) -> tuple[Any, Any, list[bytes]]:
    """Of Python's, NumPy's and torch's global generators. The host holds a GPU's too."""
    generators = [torch.default_generator]
    if mesh.device_type != "cpu":
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    of_torch = [each.get_state().numpy().tobytes() for each in generators]
    return random.getstate(), np.random.get_state(legacy=False), of_torch


def digest(mesh: DeviceMesh) -> int:
    (_, of_python, gauss), of_numpy, of_torch = _states(mesh)
    parts = *of_numpy.values(), *of_numpy["state"].values()
    arrays = [each for each in parts if isinstance(each, np.ndarray)]
    numbers = [each for each in parts if type(each) in (int, float)]
    # The hash of numbers is the same in every process.
    return hash((of_python, gauss or 0, *numbers, inputs.digest(*arrays, *of_torch)))


def take_first(mesh: DeviceMesh, hosts: Hosts) -> None:
    of_python, of_numpy, of_torch = pickle.loads(hosts.exchange(pickle.dumps(_states(mesh)))[0])
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    for owner, state in zip([torch, torch.cuda], of_torch, strict=False):
        owner.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
