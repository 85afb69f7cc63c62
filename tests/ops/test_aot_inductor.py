import tempfile

import pytest
import torch
from torch.testing import assert_close

import fused_gather
from tests.support.world import on_ranks


@pytest.mark.slow
@on_ranks(2)
def test_a_package_serves_any_length(world):
    class Module(torch.nn.Module):
        def forward(self, x):
            shard = fused_gather.reduce_scatter_unpad(x, 1).sin() + fused_gather.take_shard(x, 1)
            columns = fused_gather.all_to_all_unpad(shard, 1, x.size(1), 2)
            return fused_gather.gather_unpad(columns, 2, 4) + 1

    shapes = [{1: torch.export.Dim("s", min=2, max=999)}]
    program = torch.export.export(Module(), (world.data(2, 37, 4),), dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        model = torch._inductor.aoti_load_package(path)
        # Often, because a wait that kept the GIL would deadlock only now and then.
        for size in (2, 3, 8, 101) * 200:
            x = world.data(2, size, 4)
            assert_close(model(x), (x * 2).sin() + x + 1)
