"""Which arguments an op writes to, including the writes that its schema does not declare."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torch_storage_ext._torch.schemas import OpOverload

Written = Callable[[Any, Any], list[Tensor]]  # From a call's args and kwargs to what it writes.

_RUNNING_STATISTICS = ("running_mean", "running_var")
_UNDECLARED_WRITES = {
    **{
        f"aten::{name}": _RUNNING_STATISTICS
        for name in (
            "_batch_norm_impl_index",
            "batch_norm",
            "batch_norm_gather_stats",
            "batch_norm_gather_stats_with_counts",
            "batch_norm_update_stats",
            "cudnn_batch_norm",
            "instance_norm",
            "miopen_batch_norm",
            "native_batch_norm",
        )
    },
    "aten::_copy_from": ("dst",),
    "aten::_copy_from_and_resize": ("dst",),
    "_c10d_functional::batch_p2p_ops": ("tensors",),
    "_c10d_functional::irecv": ("tensor",),
}
# A normalization that has one of these arguments leaves its statistics alone when it is false.
_UPDATE_FLAGS = ("training", "use_input_stats")


class _Argument(NamedTuple):
    name: str
    position: int


def written_arguments(func: OpOverload) -> Written | None:
    """A function that lists the tensors that a call writes to, or None if no call does."""
    schema = func._schema
    names = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    names.update(_UNDECLARED_WRITES.get(schema.name, ()))
    if schema.name.startswith("c10d::") and schema.name.endswith("_"):
        # Every collective of this family puts its output first.
        names.add(schema.arguments[0].name)
    arguments = [_Argument(a.name, position) for position, a in enumerate(schema.arguments)]
    outputs = [argument for argument in arguments if argument.name in names]
    flags = [a for a in arguments if a.name in _UPDATE_FLAGS and schema.name.startswith("aten::")]

    def written(args: Any, kwargs: Any) -> list[Tensor]:
        updates = all(argument_of(flag, args, kwargs) for flag in flags)
        active = [output for output in outputs if updates or output.name not in _RUNNING_STATISTICS]
        return tensors_in([argument_of(output, args, kwargs) for output in active])

    return written if outputs else None


def argument_of(argument: Any, args: Any, kwargs: Any) -> Any:
    """The value in a call of an argument that has a `name` and a `position`."""
    return args[argument.position] if argument.position < len(args) else kwargs.get(argument.name)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def is_called_from_python(options: dict[str, Any]) -> bool:
    """Whether a factory op was called by a program, and not from inside one of torch's kernels.

    torch's Python bindings always pass `pin_memory`, and its kernels leave it out.
    """
    return "pin_memory" in options
