"""Composite ops as Python spells them, and the `__torch_function__` machinery that catches them."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch.schemas import OpOverload, OpOverloadPacket, is_composite
from torch_storage_ext._torch.undeclared import written_arguments
from torch_storage_ext._torch.wrappers import without_torch_function

# Where torch's Python bindings are. `torch` itself hides some of them behind Python functions.
_NAMESPACES = (
    torch,
    Tensor,
    *(getattr(torch._C, n) for n in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")),
)
_redispatch: Any = getattr(torch.overrides, "redispatch_function", None)  # Only in recent torches.


def packet_of(op: Any) -> Any:
    return op.overloadpacket if isinstance(op, OpOverload) else op


def op_named_by(function: Any) -> Any:
    """The op that `function` stands for, such as `aten.linear` for `F.linear`, or None."""
    if isinstance(function, OpOverload | OpOverloadPacket):
        return function
    op = getattr(torch.ops.aten, getattr(function, "__name__", "?"), None)
    is_spelling = isinstance(op, OpOverloadPacket) and any(function is s for s in spellings(op))
    return op if is_spelling else None


def spellings(op: Any) -> list[Any]:
    """The callables that lead straight to a composite op. There are none for any other op.

    An op that may return a view or write to an argument has none either: autograd must see its
    parts in order to track them.
    """
    packet = packet_of(op)
    overloads = [overload for overload in _overloads(packet) if not _has_out(overload)]
    if not overloads or not all(is_composite(o) and not _aliases(o) for o in overloads):
        return []
    found = [packet, *overloads]
    if overloads[0].namespace == "aten":
        names = (packet.__name__, f"__{packet.__name__}__")
        found += [getattr(namespace, name, None) for namespace in _NAMESPACES for name in names]
    # A Python function may do more than call the op, and the op is caught when it does call it.
    return [each for each in found if callable(each) and not isinstance(each, FunctionType)]


def has_side_effects(op: Any) -> bool:
    """Whether the op can draw random numbers or update running statistics."""
    return any(
        torch.Tag.nondeterministic_seeded in overload.tags or written_arguments(overload)
        for overload in _overloads(packet_of(op))
        if not _has_out(overload)
    )


def has_no_torch_function(cls: Any) -> bool:
    return cls.__torch_function__ is torch._C._disabled_torch_function_impl


def pass_on(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Calls `func` from a `__torch_function__` that has nothing to add."""
    if _redispatch and isinstance(func, FunctionType) and not torch.compiler.is_compiling():
        return _redispatch(func, types, args, kwargs)  # This also catches the ops that it calls.
    with without_torch_function():
        return func(*args, **kwargs)


def _overloads(packet: Any) -> list[Any]:
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return [overload for overload in overloads if torch._C._dispatch_has_kernel(overload.name())]


def _has_out(overload: Any) -> bool:
    return any(argument.is_out for argument in overload._schema.arguments)


def _aliases(overload: Any) -> bool:
    return any(argument.alias_info is not None for argument in overload._schema.arguments)
