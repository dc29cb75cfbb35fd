"""What the trainer integrations and `manage` need to know about the inside of `nn.Module`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

# A `with` block in which no dispatch mode runs. Subclasses still do.
without_modes: Any = _disable_current_modes

# `register_forward_hook` files each hook under a new number, and torch.compile guards on that
# number, so hooks that came and went with every step would make it compile every step again.
# torch's own numbers start at 0.
_HOOK_ID = -1


def put_forward_hooks(
    module: nn.Module, before: Callable[..., None], after: Callable[..., None]
) -> None:
    """Gives the module one pair of hooks. `after` is called even if the module raises."""
    module._forward_pre_hooks[_HOOK_ID] = before
    module._forward_hooks_always_called[_HOOK_ID] = True
    module._forward_hooks[_HOOK_ID] = after


def take_forward_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_HOOK_ID, None)
    module._forward_hooks.pop(_HOOK_ID, None)
    module._forward_hooks_always_called.pop(_HOOK_ID, None)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `module.to` does, with any function of each parameter, gradient and buffer."""
    module._apply(convert)


def trained_flags(modules: Iterable[nn.Module]) -> list[bool]:
    """Whether each of their own parameters requires a gradient. It runs before each step."""
    with torch._C.DisableTorchFunction():
        return [
            parameter.requires_grad
            for module in modules
            for parameter in module._parameters.values()
            if parameter is not None
        ]


def is_watched(module: nn.Module) -> bool:
    """Whether other code runs at each call of this module: a hook, or the older FSDP's wrapper."""
    forward = module._forward_pre_hooks or module._forward_hooks
    backward = module._backward_pre_hooks or module._backward_hooks
    return bool(forward or backward) or "_fsdp_wrapped_module" in module._modules


@contextlib.contextmanager
def substituted(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """A block in which the named parameters and buffers are these, wherever the module has them."""
    own = dict([*module.named_parameters(), *module.named_buffers()]) if tensors else {}
    by_id = {id(own[name]): each for name, each in tensors.items()}
    tables: list[Any] = [t for part in module.modules() for t in (part._parameters, part._buffers)]
    places = [(t, name, each) for t in tables for name, each in t.items() if id(each) in by_id]
    try:
        for table, name, each in places:
            table[name] = by_id[id(each)]
        yield
    finally:
        for table, name, each in places:
            table[name] = each
