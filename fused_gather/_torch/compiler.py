"""What torch's compiler is doing."""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import fx

from fused_gather._torch import names

# The guards that each trace has already.
_reasons: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
# From `comptime`, which returns nothing, to the traced code.
_answers: list[Any] = []
_KEEP_STEPS = "unsqueeze", "expand", "view", "reshape", "contiguous", "long", "add"


def is_compiling() -> bool:
    """Unlike torch.compiler.is_compiling(), also below Dynamo."""
    return names.TracingContext.try_get() is not None


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Where Dynamo 2.11 traces torch's own function, that is always true."""
    return torch.compiler.is_exporting()


def as_one_op(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Dynamo sees the function as one op, which is traced below it."""

    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"fused_gather::{name}", schema)
        torch.library.impl(f"fused_gather::{name}", "CompositeImplicitAutograd", function)
        op = getattr(torch.ops.fused_gather, name)

        def call(*args: Any) -> Any:
            return (
                op(*args)
                if torch.compiler.is_compiling() and not is_exporting()
                else function(*args)
            )

        return call

    return define


def ask(question: Callable[[Any], Any], tensor: torch.Tensor) -> Any:
    """For code that Dynamo traces: `question` of the tensor's node, as a constant with no guard."""
    names.comptime(_find_answer)
    return _take_answer()


def _find_answer(frame: Any) -> None:
    question = frame.get_local("question").as_python_constant()
    _answers.append(question(frame.get_local("tensor").as_proxy().node))


@torch.compiler.assume_constant_result
def _take_answer() -> Any:
    return _answers.pop()


def origin_of(node: fx.Node) -> fx.Node:
    """The tensor from which this one came by views, casts, and sums with a number."""
    while node.op != "placeholder" and getattr(node.target, "__name__", node.target) in _KEEP_STEPS:
        first, *rest = node.all_input_nodes
        is_alone = not any(isinstance(x.meta.get("example_value"), torch.Tensor) for x in rest)
        if first is not node.args[0] or not is_alone:
            break
        node = first
    return node


def look_into(function: Any) -> tuple[str, str, dict[str, Any]]:
    """A function's file, qualified name and closure, also if Dynamo is tracing its maker."""
    if not torch.compiler.is_dynamo_compiling():
        held = dict(inspect.getclosurevars(function).nonlocals)
        return function.__code__.co_filename, function.__qualname__, held
    cells: Any = None
    names.comptime(_find_closure)
    file, name, variables = _take_answer()
    if cells is None:
        cells = [each.cell_contents for each in function.__closure__] if variables else []
    return file, name, dict(zip(variables, cells, strict=True))


def _find_closure(frame: Any) -> None:
    tracer = frame._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function = tracer.symbolic_locals["function"].realize()
    code, is_new = function.get_code(), hasattr(function, "fn_name")
    name = function.fn_name.as_python_constant() if is_new else function.fn.__qualname__
    _answers.append((code.co_filename, name, code.co_freevars))
    if is_new and (closure := function.closure) is not None:
        contents = [tracer.output.side_effects.load_cell(each) for each in closure.items]
        tracer.symbolic_locals["cells"] = type(closure)(contents)


def when_graph_is_complete(change: Callable[[fx.GraphModule], None]) -> None:
    """Dynamo then calls it once with the graph that it is tracing, before the backend sees that."""
    output = names.Tracer.current_tx().output
    if change not in output.register_finalizer_fns:
        output.add_graph_finalizer(change)


def restart_trace() -> NoReturn:
    raise names.find("torch._dynamo.exc:RestartAnalysis")


def is_packaging() -> bool:
    """Whether the graph is for AOTInductor."""
    return bool(names.inductor("virtualized:V").aot_compilation)


def is_for_inductor() -> bool:
    """Whether Inductor has asked for the graph that is being traced below Dynamo."""
    return isinstance(names.inductor("virtualized:V").fake_mode, torch._subclasses.FakeTensorMode)


def never_compile(*functions: Any) -> None:
    """Between two graphs Dynamo compiles any frame that is not torch's. Unlike
    torch.compiler.disable, this still lets it trace through these."""
    frames = names.find("torch._C._dynamo.eval_frame")
    skip = frames._FrameAction.SKIP
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def only_inline(*functions: Any) -> None:
    """After a graph break Dynamo traces each enclosing function again, up to that break. These it
    runs as they are, and goes on with what they call."""
    frames = names.find("torch._C._dynamo.eval_frame")
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def will_break_again(function_name: str, enclosing: Any) -> bool:
    """Whether a graph has broken within a function of that name, and this trace is one of those
    that follow a break, below a call of `enclosing` that Dynamo has given up."""
    reasons = names.find("torch._dynamo.utils:graph_break_reasons")
    tracer = names.Tracer.current_tx()
    if not reasons or tracer.one_graph or tracer.error_on_graph_break:
        return False
    is_within = any(x.name == function_name for each in reasons for x in each.user_stack)
    frames = traceback.walk_stack(inspect.currentframe())
    return is_within and any(each.f_code is enclosing.__code__ for each, _ in frames)


def recompile_unless(holds: Callable[[], bool], reason: str) -> None:
    """Guards the graph being traced on something that Dynamo cannot see."""
    context = names.TracingContext.get()
    if reason not in (reasons := _reasons.setdefault(context, set())):
        reasons.add(reason)
        guard = names.GlobalStateSource().make_guard(functools.partial(_add_guard, holds, reason))
        context.guards_context.dynamo_guards.add(guard)


def _add_guard(holds: Callable[[], bool], reason: str, builder: Any, guard: Any) -> None:
    builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [reason], guard.user_stack)
