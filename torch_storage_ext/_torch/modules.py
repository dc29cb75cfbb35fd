"""What the trainer integrations and `manage` need to know about the inside of `nn.Module`."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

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
