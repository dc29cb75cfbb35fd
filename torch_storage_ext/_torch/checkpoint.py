"""The one place that touches torch's checkpointing.

Note [Regions] in csrc/offload/rebuild/region.h says what a budget does with a region.

torch looks up `_checkpoint_hook` each time that a region begins, whoever has imported `checkpoint`.
We take its place while any budget's block is open. A region that is not inside such a block, or
that is made in a way that we do not know, gets torch's own hooks and nothing more.

Reentrant regions are left alone. Their first run records no graph, and with one it could choose
other kernels and add gradients up in another order.
"""

import contextlib
import functools
import importlib
import random
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from torch_storage_ext import _C
from torch_storage_ext._torch.autograd import no_dispatch
from torch_storage_ext._torch.dynamo import outside_dynamo

_module: Any = importlib.import_module("torch.utils.checkpoint")
_TORCH_HOOKS = _module._checkpoint_hook
# None, and selective checkpointing's. Any other could make the second run differ from the first.
_NEUTRAL_CONTEXTS = contextlib.nullcontext, _module._CachedTorchDispatchMode

_lock = threading.Lock()
_open_engines: set[_C.Engine] = set()


def update_regions(engine: _C.Engine) -> None:
    """Takes note that a budget's block has opened or closed. Calling it again does no harm."""
    with _lock:
        (_open_engines.add if engine.is_open() else _open_engines.discard)(engine)
        if _module._checkpoint_hook in (_TORCH_HOOKS, _hooks_for):  # Others may have put theirs.
            _module._checkpoint_hook = _hooks_for if _open_engines else _TORCH_HOOKS


@outside_dynamo
def _hooks_for(frame: Any, *args: Any, **kwargs: Any) -> Any:
    theirs = _TORCH_HOOKS(frame, *args, **kwargs)
    region = _C.Region.for_this_thread()
    if region is None:
        return theirs
    settings = _closure_of(frame.recompute_fn)
    if type(settings.get("recompute_context")) not in _NEUTRAL_CONTEXTS:
        return theirs
    if region.is_nested() and not _survive_detaching(_arguments_of_the_call()):
        return theirs
    frame.recompute_fn = functools.partial(
        _run_again, region, frame.recompute_fn, frame.metadata_fn
    )
    frame.metadata_fn = functools.partial(_metadata_of, frame.metadata_fn)
    _watch_replacements()
    return _C.FirstRun(
        region, theirs.pack_hook, theirs.unpack_hook, _generators(settings), bool(frame.early_stop)
    )


def _closure_of(function: Any) -> dict[str, Any]:
    """`checkpoint` keeps its arguments nowhere else."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has not been set.
            values[name] = cell.cell_contents
    return values


def _arguments_of_the_call() -> tuple[Any, ...]:
    frame: Any = sys._getframe()
    while frame.f_globals is not vars(_module):
        frame = frame.f_back
    return tuple(frame.f_locals.get("args", ()))


def _survive_detaching(arguments: tuple[Any, ...]) -> bool:
    """The outer region hands a nested one's second run detached inputs, which are new objects."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    are_bare = all(type(each) in (Tensor, Parameter) and not vars(each) for each in tensors)
    return are_bare and len(set(map(id, tensors))) == len(tensors)


@functools.cache
def _watch_replacements() -> None:
    """A module's tensor may be replaced at any time before backward, so these hooks stay."""
    register_module_buffer_registration_hook(_before_registration)
    register_module_parameter_registration_hook(_before_registration)


def _before_registration(module: Module, name: str, new: Tensor | None) -> None:
    if not torch.compiler.is_compiling():
        for tensors in (module._buffers, module._parameters):
            if name in tensors and isinstance(old := tensors[name], Tensor) and old is not new:
                _C.note_replacement(old)


def _generators(settings: dict[str, Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The three lists of csrc/offload/torch/generators.h."""
    python = random.random.__self__  # type: ignore[attr-defined]
    getters: list[Any] = [functools.partial(getattr, python, "gauss_next")]
    objects, restored = [python], []
    if numpy := _numpy_generator():
        objects += [numpy, numpy._bit_generator]
    preserves = settings.get("preserve_rng_state", False)
    if not preserves:
        getters.append(torch.default_generator.get_state)
    # torch puts back those of the devices that the positional arguments are on.
    devices = settings.get("fwd_devices", ()) if preserves else ()
    for index, generator in enumerate(_device_generators()):
        if index in devices:
            restored.append(generator)
        else:
            getters.append(generator.get_state)
    return getters, objects, restored


@functools.cache
def _numpy_generator() -> Any:
    try:
        return importlib.import_module("numpy.random").random.__self__
    except ImportError:
        return None


@functools.cache
def _accelerator() -> Any:
    return torch.get_device_module() if torch.accelerator.is_available() else None


def _device_generators() -> Sequence[Any]:
    device = _accelerator()
    if hasattr(device, "default_generators"):  # There are none until the device is initialized.
        return device.default_generators  # type: ignore[no-any-return]
    if not (hasattr(device, "get_rng_state") and getattr(device, "_initialized", True)):
        return ()
    return [_DeviceGenerator(device, index) for index in range(device.device_count())]


class _DeviceGenerator(NamedTuple):
    """Stands for a generator that the device's module does not hand out."""

    module: Any
    device: int

    @outside_dynamo
    def get_state(self) -> Tensor:
        with no_dispatch():
            return self.module.get_rng_state(self.device)  # type: ignore[no-any-return]

    @outside_dynamo
    def set_state(self, state: Tensor) -> None:
        with no_dispatch():
            self.module.set_rng_state(state, self.device)


class _StandIn:
    """What torch holds in place of a tensor from the second run, so that the tensor can leave."""

    requires_grad = False

    def __init__(self, packed: object, metadata: object) -> None:
        self.packed = packed
        self.metadata = metadata

    def detach(self) -> "_StandIn":
        return self


def _metadata_of(describe: Callable[[Tensor], object], saved: Tensor | _StandIn) -> object:
    return saved.metadata if isinstance(saved, _StandIn) else describe(saved)


def _run_again(
    region: _C.Region, run: Callable[..., None], describe: Callable[[Tensor], object], *args: Any
) -> None:
    if torch._C._current_graph_task_id() < 0:  # Somebody is only looking at a saved tensor.
        return run(*args)
    their_pack = _C.innermost_pack_hook()

    @outside_dynamo
    def pack(tensor: Tensor) -> _StandIn:
        stand_in = _StandIn(region.save_again(tensor), describe(tensor))
        their_pack(stand_in)  # After the last save that is needed, this raises to end the run.
        return stand_in

    with _C.SecondRun(region, pack, _unpack):
        return run(*args)


@outside_dynamo
def _unpack(stand_in: _StandIn) -> Tensor:
    return _C.unpack_hook(stand_in.packed)
