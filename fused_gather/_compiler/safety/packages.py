"""Makes an AOTInductor package stop at an op's error, which older versions of torch only print."""

import functools
from collections.abc import Callable
from typing import Any

_CALL = "aoti_torch_proxy_executor_call_function("


def stop_at_errors(graph: Any) -> None:
    if graph.aot_mode and graph.cpp_wrapper:
        graph.wrapper_code.writeline = functools.partial(_write, graph.wrapper_code.writeline)


def _write(write: Callable[[Any], None], line: Any) -> None:
    is_unchecked = isinstance(line, str) and line.startswith(_CALL)
    write(f"AOTI_TORCH_ERROR_CODE_CHECK({line.removesuffix(';')});" if is_unchecked else line)
