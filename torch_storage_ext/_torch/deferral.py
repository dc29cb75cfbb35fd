"""What it takes to put off computing a tensor, and to notice what has changed meanwhile."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_storage_ext import _C
from torch_storage_ext._torch.pytree import tree_leaves

_T = TypeVar("_T", bound=Tensor)


def without_data(cls: type[_T], like: Tensor, device: torch.device) -> _T:
    """A tensor of class `cls` with the dtype and layout of `like`. It refuses its address."""
    made = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    _C.guard_storage(made)
    return made


def name_in_torch(func: Any) -> str:
    """What a function that `__torch_function__` is given is called, or "" if it is not torch's.

    A property's getter has the name of the property, and its setter has "=" after that.
    """
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
    module = getattr(func, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or module.startswith(("torch._ops", "torch.ops")):
        return ""
    return name.removeprefix("special_").removeprefix("linalg_")


def write_count(tensor: Tensor) -> int:
    """Rises with each write that autograd sees. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def share_storage(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def only_reads(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> set[int]:
    """The ids of the arguments that an op neither writes to nor returns a view of.

    Only torch's own schemas are believed. Those of the collectives, for one, declare no write.
    """
    if op.namespace != "aten":
        return set()
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False), **kwargs)
    aliased = [given.get(each.name) for each in declared if each.alias_info is not None]
    return set(map(id, tree_leaves(given))) - set(map(id, tree_leaves(aliased)))


def skipping_subclasses(
    func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Calls `func` without the `__torch_function__` of its arguments."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is running was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages this module, and so may free its weights' memory after it has run."""
    return any(getattr(each, "_is_fsdp_managed_module", False) for each in module.modules())


def is_fsdp_hook(hook: object) -> bool:
    """Whether FSDP put this hook on an output. It ignores the gradient, and needs only the time."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


def is_tracker_hook(hook: Callable[..., object]) -> bool:
    """Whether this only tells `FlopCounterMode` which module's backward pass is running."""
    callback = inspect.isfunction(hook) and inspect.getclosurevars(hook).nonlocals.get("fn")
    return getattr(callback, "__module__", "") == "torch.utils.module_tracker"


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` returned this module, or its `compile()` method has been called."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    is_wrapper = dynamo is not None and isinstance(module, dynamo.OptimizedModule)
    return is_wrapper or module._compiled_call_impl is not None
