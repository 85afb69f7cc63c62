"""Checks of error messages."""

import os

import pytest
import torch.distributed as dist

from fused_gather import gather_unpad
from tests.support.world import assert_same_bytes


def error_of(function, *args, kind=ValueError, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def assert_says(message, *parts):
    for part in parts:
        assert part in message, f"{part!r} is not in {message!r}"


def assert_group_works(world):
    full = world.data(2, 7)
    assert_same_bytes(gather_unpad(world.shard(full, 1), 1, 7), full)


def common_error(function, *args, **kwargs):
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, error_of(function, *args, **kwargs))
    assert len(set(messages)) == 1, messages
    return messages[0]


def tell_peers(world):
    if world.path != "direct":
        os.environ["FUSED_GATHER_CHECK"] = "1"
