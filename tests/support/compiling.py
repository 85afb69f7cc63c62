"""Ways to see what torch.compile made."""

import contextlib

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._inductor.virtualized import V


def no_recompiles():
    return torch._dynamo.config.patch(error_on_recompile=True)


def vectorized():
    """Inductor's default, whose tail loops are one more place to guard on a length."""
    return torch._inductor.config.patch({"cpp.simdlen": None})


def one_graph_after(step):
    """A context for each step of a loop, in which only step 0 may compile."""
    return no_recompiles() if step else contextlib.nullcontext()


class Recorder:
    """A backend that runs and keeps the graphs that Inductor would be given."""

    def __init__(self):
        self.dynamo, self.forward, self.backward = [], [], []

    def __call__(self, graph, inputs):
        def keep_in(graphs):
            def compiler(module, _):
                graphs.append(module.graph)
                return torch._functorch.aot_autograd.make_boxed_func(module)

            return compiler

        self.dynamo.append(graph.graph)
        with V.set_fake_mode(detect_fake_mode(inputs)):  # as Inductor does
            return aot_autograd(
                fw_compiler=keep_in(self.forward),
                bw_compiler=keep_in(self.backward),
                partition_fn=min_cut_rematerialization_partition,
            )(graph, inputs)


def calls(graph, text):
    return [node for node in graph.nodes if node.op == "call_function" and text in str(node.target)]


class _Stop(BaseException):
    """Inductor would wrap any other."""


def stop_at(hook, function, *args, options=None, read=lambda given: given, **keywords):
    """What Inductor hands to that hook of its config. No code is generated."""

    def stop(given):
        raise _Stop(read(given))

    try:
        torch.compile(function, fullgraph=True, options={hook: stop} | (options or {}), **keywords)(
            *args
        )
    except _Stop as stopped:
        return stopped.args[0]
    raise AssertionError(f"Inductor did not call {hook}")


def last_graph(function, *args, **keywords):
    return stop_at("post_grad_custom_post_pass", function, *args, **keywords)


def graphs_so_far():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
