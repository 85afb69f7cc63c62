"""The calls that Dynamo puts into a graph without showing them to the scope: a model's own autograd
functions, and functions that are allowed in graphs, such as those of einops and `torch.masked`.

The rules around them were traced for the placements that Dynamo assumed. So each such call is made
to take and to return those, whatever it computes. So is an op for which torch has no fixed plan.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import model_meshes, specs
from fused_gather._dtensor.ops import planner
from fused_gather._models.engine.functions import place_of
from fused_gather._torch import TORCH_VERSION, compiler, names

_CALLS = "call_function", "call_method"
# Operators, attributes, and DTensor's conversions.
_NOT_UNSEEN = "_operator", "builtins", "torch.distributed"


@torch.compiler.assume_constant_result
def watch_this_graph() -> None:
    compiler.when_graph_is_complete(_mend_calls)


def _mend_calls(root: fx.GraphModule) -> None:
    for module in [each for each in root.modules() if isinstance(each, fx.GraphModule)]:
        for node in [each for each in module.graph.nodes if each.op in _CALLS]:
            values = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
            meshes = [each.device_mesh for each in specs.dtensors_in(values)]
            is_ours = bool(meshes) and all(map(model_meshes.has, meshes))
            if node.target is names.apply_function:
                if TORCH_VERSION < (2, 12):
                    _detach_unread(node, module.get_submodule(node.args[0].target))
                node.target = _apply if is_ours else node.target
            elif is_ours and (planner.SEARCHED in node.meta or _is_unseen(node.target)):
                results = specs.tensors_in(names.pytree.tree_leaves(values[0]))
                places = [place_of(each) for each in results]
                function = node.target if callable(node.target) else getattr(Tensor, node.target)
                node.op, node.target = "call_function", _on_dtensors(function, meshes[0], places)
        module.recompile()


def _is_unseen(function: Any) -> bool:
    if not inspect.isroutine(function) or function in names.overridable_functions():
        return False
    module = getattr(function, "__module__", None) or ""
    return not (names.is_dynamos(function) or module.startswith(_NOT_UNSEEN))


def _on_dtensors(function: Any, mesh: Any, places: list[Any]) -> Any:
    def replicate(tensor: Tensor) -> Tensor:
        """Below autograd, DTensor can take only a constant as replicated."""
        is_learned = tensor.requires_grad and not isinstance(tensor, DTensor)
        return DTensor.from_local(tensor, mesh, run_check=False) if is_learned else tensor

    def call_unseen(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = names.pytree.tree_map_only(Tensor, replicate, (args, kwargs))
        results, assumed = function(*args, **kwargs), iter(places)
        return names.pytree.tree_map_only(Tensor, lambda x: _place(x, next(assumed)), results)

    return call_unseen


def _detach_unread(call: fx.Node, forward: Any) -> None:
    """Torch 2.11 also returns the forward pass's intermediates. One that is the very output, as
    before a cast that changes nothing, would take the output's gradient and drop it."""
    read, end = {each.args[1] for each in call.users if each.users}, forward.graph.output_node()
    outputs, saved = list(end.args[0][0]), end.args[0][1]
    with forward.graph.inserting_before(end):
        for at, output in enumerate(outputs):
            if at not in read and isinstance(output.meta.get("example_value"), Tensor):
                outputs[at] = forward.graph.call_method("detach", (output,))
    end.args = ((tuple(outputs), saved),)
    forward.recompile()


def _apply(forward: Any, backward: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass was traced on gradients that are placed like the outputs."""
    outputs = names.apply_function(forward, backward, *args, **kwargs)
    made = [x for x in specs.tensors_in([outputs]) if x.grad_fn is not None]
    if made:
        node: Any = made[0].grad_fn
        of_outputs = {each.output_nr: place_of(each) for each in made}
        of_inputs = dict(enumerate(map(place_of, specs.tensors_in(args))))
        node.register_prehook(functools.partial(_place_gradients, of_outputs))
        node.register_hook(functools.partial(_place_gradients, of_inputs))
    return outputs


def _place_gradients(places: dict[int, Any], grads: Any, *_: Any) -> tuple[Any, ...]:
    def place(grad: Any, at: int) -> Any:
        if grad is None or at not in places:
            return grad
        return _place(grad, places[at] and (places[at][0], specs.without_terms(places[at][1])))

    return tuple(place(grad, at) for at, grad in enumerate(grads))


def _place(tensor: Tensor, place: Any) -> Tensor:
    if place_of(tensor) == place:
        return tensor
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, place[0], run_check=False)
    return tensor.full_tensor() if place is None else tensor.redistribute(placements=place[1])
