"""Which of autograd's modes and torch.func's transforms a call is running under."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad


def in_forward_mode() -> bool:
    """Below autograd, as inside `__torch_dispatch__`, there are no tangents to ask for."""
    return forward_ad._current_level >= 0 and not torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.AutogradFunctionality
    )


def no_forward_mode() -> AbstractContextManager[object]:
    """A block in which no tensor has a tangent."""
    return forward_ad._set_fwd_grad_enabled(False)


def in_transform() -> bool:
    """Whether `vmap`, `grad`, `jvp` or another transform of torch.func is running."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is a transform's stand-in for another tensor."""
    functorch = torch._C._functorch
    return (
        functorch.is_batchedtensor(tensor)
        or functorch.is_gradtrackingtensor(tensor)
        or functorch.is_legacy_batchedtensor(tensor)
    )


def outside_transforms() -> AbstractContextManager[object]:
    """A block that runs as if no transform were active."""
    return temporarily_clear_interpreter_stack()


@contextmanager
def below_autograd() -> Iterator[None]:
    """A block in which composite ops reach `__torch_dispatch__` whole, and record no gradient."""
    # Autocast would cache a cast that has no history, and later ops would get no gradient from it.
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch._C._AutoDispatchBelowAutograd():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def no_autocast() -> AbstractContextManager[object]:
    return torch._C._DisableAutocast()
