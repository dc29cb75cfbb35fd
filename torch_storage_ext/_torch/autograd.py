"""What saved-tensor hooks need to know about autograd, and how they stay out of sight."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def data_bytes(tensor: Tensor) -> int:
    """The size of the elements that a tensor stores; 0 while that is symbolic."""
    elements = tensor.numel() if tensor.layout not in _SPARSE_LAYOUTS else tensor._nnz()
    return elements * tensor.element_size() if type(elements) is int else 0


def is_movable_part(wrapper: Tensor, name: str) -> bool:
    """Whether this inner tensor may be replaced by a copy.

    A jagged tensor's ragged size is tied to the identity of its offsets, so only its values may.
    """
    return not wrapper.is_nested or name == "_values"


def no_torch_function() -> AbstractContextManager[object]:
    """A `with` block in which no `__torch_function__` runs, of a mode or of a subclass."""
    return torch._C.DisableTorchFunction()


def no_dispatch() -> AbstractContextManager[object]:
    """A `with` block in which no `__torch_dispatch__` runs, of a mode or of a subclass."""
    return torch._C._DisableTorchDispatch()


def profiler_range(name: str) -> AbstractContextManager[object]:
    """Like torch.profiler.record_function, but nearly free when nothing is being profiled."""
    return torch._C._profiler._RecordFunctionFast(name)
