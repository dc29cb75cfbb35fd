"""Keeping Python code out of torch.compile's sight, and getting at the graph that it makes."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")
_eval_frame: Any = torch._C._dynamo.eval_frame
set_tracer = _eval_frame.set_eval_frame  # It returns the one that it replaces.


def outside_dynamo(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Like torch.compiler.disable, which would import Dynamo for those who never compile."""

    @functools.wraps(function)
    def untraced(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        tracer = set_tracer(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_tracer(tracer)

    return never_traced(untraced)


def never_traced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that calls `set_tracer` itself, as `outside_dynamo` would, to save a call."""
    skip_frames(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def called_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Dynamo calls it when it meets it, and leaves it out of the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def whole_in_graph(function: Callable[[Any], _R]) -> Callable[[Any], _R]:
    """Like torch.compiler.allow_in_graph, which would import Dynamo for those who never compile.

    Dynamo puts the call into its graph unread, and AOTAutograd runs it as eager mode does.
    """

    @called_while_tracing
    def allow() -> None:
        torch.compiler.allow_in_graph(function)

    def call(argument: Any) -> _R:
        if torch.compiler.is_dynamo_compiling():
            allow()
        return function(argument)

    return call


def put_before_backend(compile_with: Callable[[Any, Any, Any], Any]) -> None:
    """Has `compile_with(backend, graph_module, examples)` compile the graph that Dynamo is tracing.

    It does nothing if Dynamo is not tracing, or is tracing for torch.export.
    """
    tracer = sys.modules.get("torch._dynamo.symbolic_convert")
    output = getattr(getattr(getattr(tracer, "tls", None), "current_tx", None), "output", None)
    if output is None or output.export or getattr(output.compiler_fn, "func", None) is compile_with:
        return
    replacement: Any = functools.partial(compile_with, output.compiler_fn)
    replacement.__name__ = getattr(output.compiler_fn, "__name__", "backend")  # For error messages.
    output.compiler_fn = replacement


def example_of(node: Any) -> Any:
    """The fake value of a node in Dynamo's graph, or None."""
    return getattr(node, "meta", {}).get("example_value")


def skip_frames(function: Any) -> None:
    """Keeps Dynamo from compiling `function` when it is called between two graphs."""
    code = function.__code__
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        skip = _eval_frame._FrameAction.SKIP
        strategy = _eval_frame._FrameExecStrategy(skip, skip)
        _eval_frame.set_code_exec_strategy(code, strategy)
    else:  # torch 2.6
        _eval_frame.skip_code(code)
