"""Before each outermost call, the ranks of a split model make sure that they start alike.

Their hosts exchange a few digests. Inputs that differ are an error. Generators and replicated
weights that differ take the first rank's values.
"""

import collections
import copy
import struct
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fused_gather import _groups
from fused_gather._dtensor import model_meshes
from fused_gather._models.agreement import generators, inputs, replicas
from fused_gather._models.agreement.hosts import Hosts
from fused_gather._models.engine.grid import Grid
from fused_gather._models.training import sharded
from fused_gather._ops import ops
from fused_gather._torch import compiler, names, traced_arguments

_STATE = struct.Struct("q?")


class Agreement:
    def __init__(self, model: nn.Module, grid: Grid) -> None:
        self.model, self.grid, self.meshes, self.mesh = model, grid, grid.meshes, grid.mesh
        # None until a call has passed the check.
        self._parameters: replicas.Parameters | None = None

    def __deepcopy__(self, memo: Any) -> "Agreement":
        return Agreement(copy.deepcopy(self.model, memo), self.grid)

    def note_meshes(self) -> None:
        for mesh in (*self.meshes, self.mesh):
            model_meshes.add(mesh)

    def before_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self.check(module, dict([*enumerate(args), *kwargs.items()]))
        elif torch.compiler.is_dynamo_compiling() and not compiler.is_exporting():
            names.comptime(_check_when_run)

    @torch.compiler.disable
    def check(self, module: nn.Module, arguments: dict[Any, Any]) -> None:
        self.note_meshes()
        if max(self.grid.sizes) == 1 or _is_capturing(self.mesh.device_type):
            return
        with names.without_modes(), names.DisableFuncTorch():
            is_first = self._parameters is None
            # A call that raises must leave its changes to the next one.
            parameters, self._parameters = self._parameters or replicas.Parameters(self.model), None
            has_changed = parameters.have_changed()
            given = inputs.Inputs({"the module": module, **arguments}, waits=is_first)
            every = [Hosts.of(name) for name in self.grid.groups]
            for mesh, hosts in zip(self.meshes, every, strict=True):
                hosts.num_calls += 1
                own = _STATE.pack(generators.digest(mesh), has_changed)
                found = [_STATE.unpack(each) for each in inputs.compare(given, hosts, every, own)]
                if any(digest != found[0][0] for digest, _ in found):
                    generators.take_first(mesh, hosts)
                if has_changed := any(each for _, each in found):
                    replicas.share(self.model, mesh)
            if has_changed and self.grid.sequence is not None:
                sharded.leave_sums_to_fsdp(self.model, self.grid.sequence)
            self._parameters = parameters


def at_split(model: nn.Module, mesh: DeviceMesh, shares_parameters: bool) -> None:
    with names.disable_current_modes():
        replicas.share(model, mesh, shares_parameters)
    model_meshes.add(mesh)
    share_generators(mesh)


def share_generators(mesh: DeviceMesh) -> None:
    with names.disable_current_modes():
        generators.take_first(mesh, Hosts.of(_groups.name_of(mesh)))


def _is_capturing(device_type: str) -> bool:
    """A CUDA graph's replay runs no host code, and its capture may read no state."""
    return device_type == "cuda" and torch.cuda.is_current_stream_capturing()


def _check_when_run(frame: Any) -> None:
    """What the compiled function is given is checked before its graph, by the eager code. So the
    check adds no guard, and comes before any draw. What the graph computes is checked by an op."""
    call = traced_arguments.Arguments(frame, inputs.is_record)
    agreement = call.value_of("self")
    agreement.note_meshes()
    call.run_before_graph(_check_given, "self", "module")
    if call.tensors or call.sizes:
        group_names = " ".join(map(_groups.name_of, agreement.meshes))
        call.add_to_graph(ops._compare_inputs.default, group_names)


@torch.compiler.disable
def _check_given(agreement: Agreement, module: nn.Module, keys: Any, *values: Any) -> None:
    arguments = collections.defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        arguments[key].append(value)
    agreement.check(module, {key: x[0] if len(x) == 1 else x for key, x in arguments.items()})


@torch.library.custom_op(
    "fused_gather::_compare_inputs", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _compare_inputs(tensors: list[Tensor], sizes: list[int], group_names: str) -> Tensor:
    if not any(_is_capturing(each.device.type) for each in tensors):
        given = inputs.Inputs({"what the graph computes": [*tensors, *sizes]}, waits=False)
        every = [Hosts.of(name) for name in group_names.split()]
        for hosts in every:
            inputs.compare(given, hosts, every)
    return _nothing(tensors)


@_compare_inputs.register_fake
def _nothing(tensors: list[Tensor], *_: Any) -> Tensor:
    return torch.empty(0, dtype=torch.bool, device=tensors[0].device if tensors else "cpu")


torch.fx.node.has_side_effect(ops._compare_inputs.default)
