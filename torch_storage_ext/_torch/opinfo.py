"""torch's OpInfo database, and the internals that it takes to watch a call."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_storage_ext._torch.pytree import tree_leaves
from torch_storage_ext._torch.wrappers import defines_torch_dispatch


def database() -> list[Any]:
    """Every OpInfo.

    The import takes seconds, freezes `torch.backends`' flags and switches hypothesis to another
    profile, so it belongs in a process that the user does not go on with.
    """
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def full_name(info: Any) -> str:
    """Tells apart the OpInfos of one name, as in `div.floor_rounding`."""
    return ".".join(filter(None, [info.name, info.variant_test_name]))


def samples(
    info: Any, dtype: torch.dtype, device: str
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of each sample. There are none for a dtype that the op lacks."""
    if info.supports_dtype(dtype, torch.device(device).type):
        # `sample_inputs` would reseed from the name of the calling test.
        for sample in info.sample_inputs_func(info, device, dtype, False):
            yield (sample.input, *sample.args), sample.kwargs


def leaves_memory_uninitialized(info: Any) -> bool:
    # This goes by name, because torch 2.6 has no flag for it and the later flag misses resizes.
    return "empty" in info.name.split("_") or info.name in ("resize_", "resize_as_")


@contextlib.contextmanager
def junk_in_new_memory() -> Iterator[None]:
    """A block in which the CPU allocator fills what it hands out: float32 reads it as NaN.

    Deterministic mode fills memory too, but changes kernels and raises for packed dtypes.
    """
    try:
        flag = ctypes.c_bool.in_dll(
            ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_cpu_allocator_do_junk_fill"
        )
    except ValueError:  # A torch built with gflags has it under a mangled name.
        flag = ctypes.c_bool()
    before, flag.value = flag.value, True
    try:
        yield
    finally:
        flag.value = before


def version(tensor: Tensor) -> int:
    return tensor._version


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def dispatches_to_python(tensor: Tensor) -> bool:
    return defines_torch_dispatch(type(tensor))


def _writes_to_a_list(func: Any) -> bool:
    return any(
        isinstance(argument.type, torch.ListType)
        and argument.alias_info is not None
        and argument.alias_info.is_write
        for argument in func._schema.arguments
    )


def _counting_versions() -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def _random_state(tree: Any) -> Tensor:
    """The state of the CPU's generator, and of those of the devices that these tensors are on."""
    devices = {t.device for t in tree_leaves(tree) if isinstance(t, Tensor) and not t.is_cpu}
    states = [torch.get_device_module(device).get_rng_state(device) for device in devices]
    return torch.cat([torch.get_rng_state(), *states])


class PassThrough(TorchDispatchMode):
    """Runs each op as it is, so that plain tensors take the paths that torch has for subclasses.

    Attributes:
        drew_random_numbers: Whether any op did.
        computing_ops: How many ops ran, not counting views.
    """

    drew_random_numbers = False
    computing_ops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        state = _random_state(args) if may_draw else None
        self.computing_ops += not func.is_view
        # Kernels that write to a list bump versions themselves, and a mode would switch that off.
        # A subclass is expected to do those bumps, so keep them here. Otherwise a subclass that
        # omits them would match this mode, and torch would get the blame.
        with _counting_versions() if _writes_to_a_list(func) else contextlib.nullcontext():
            result = func(*args, **(kwargs or {}))
        if state is not None and not torch.equal(state, _random_state(args)):
            self.drew_random_numbers = True
        return result
