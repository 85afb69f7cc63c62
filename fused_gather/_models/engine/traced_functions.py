"""A model's own autograd functions, in a graph.

Dynamo traces the backward pass on gradients that are placed like the outputs, and hands on whatever
that returns. So each gradient is placed like its tensor, on the way in and on the way out.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._torch import TORCH_VERSION, names


@torch.compiler.assume_constant_result
def watch_this_graph() -> None:
    """No mode sees the calls of such functions, so they are found once the graph is complete."""
    output = names.Tracer.current_tx().output
    if _mend_calls not in output.register_finalizer_fns:
        output.add_graph_finalizer(_mend_calls)


def _mend_calls(root: fx.GraphModule) -> None:
    for module in [each for each in root.modules() if isinstance(each, fx.GraphModule)]:
        for node in module.graph.find_nodes(op="call_function", target=names.apply_function):
            if TORCH_VERSION < (2, 12):
                _detach_unread(node, module.get_submodule(node.args[0].target))
            if specs.dtensors_in([x.meta.get("example_value") for x in (node, *node.args[2:])]):
                node.target = apply
                module.recompile()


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


def apply(forward: Any, backward: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = names.apply_function(forward, backward, *args, **kwargs)
    made = [x for x in specs.tensors_in([outputs]) if x.grad_fn is not None]
    if made:
        node: Any = made[0].grad_fn
        of_outputs = {each.output_nr: _place_of(each) for each in made}
        of_inputs = dict(enumerate(map(_place_of, specs.tensors_in(args))))
        node.register_prehook(functools.partial(_place_all, of_outputs))
        node.register_hook(functools.partial(_place_all, of_inputs))
    return outputs


def _place_of(tensor: Tensor) -> Any:
    if not isinstance(tensor, DTensor):
        return None
    return tensor.device_mesh, specs.without_terms(tensor.placements)


def _place_all(places: dict[int, Any], grads: Any, *_: Any) -> tuple[Any, ...]:
    return tuple(
        grad if grad is None or at not in places else _place(grad, places[at])
        for at, grad in enumerate(grads)
    )


def _place(grad: Tensor, place: Any) -> Tensor:
    if place is None:
        return grad.full_tensor() if isinstance(grad, DTensor) else grad
    mesh, placements = place
    if not isinstance(grad, DTensor):
        grad = DTensor.from_local(grad, mesh, run_check=False)
    return grad.redistribute(placements=placements)
