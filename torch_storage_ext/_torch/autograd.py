"""What saved-tensor hooks need to know about autograd, and how they stay out of sight."""

from contextlib import AbstractContextManager
from inspect import ismemberdescriptor

import torch
from torch import Tensor

from torch_storage_ext._torch import traceable
from torch_storage_ext._torch.dynamo import outside_dynamo

_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def data_bytes(tensor: Tensor) -> int:
    """The size of the elements that a tensor stores; 0 while that is symbolic."""
    elements = tensor.numel() if tensor.layout not in _SPARSE_LAYOUTS else tensor._nnz()
    return elements * tensor.element_size() if type(elements) is int else 0


@outside_dynamo
def movable_parts(tensor: Tensor) -> list[Tensor]:
    """The inner tensors whose bytes may leave, once for each reference that the wrapper has.

    A part that a property computes may be held from anywhere, so it is left out. So are a jagged
    tensor's offsets, which are small and which torch looks up by their identity.
    """
    if not traceable.is_traceable_wrapper(tensor):
        return []
    parts, _ = traceable.flatten(tensor)
    return [
        part
        for name, part in parts.items()
        if isinstance(part, Tensor)
        and (not tensor.is_nested or name == "_values")
        and (
            vars(tensor).get(name) is part or ismemberdescriptor(getattr(type(tensor), name, None))
        )
    ]


def no_dispatch() -> AbstractContextManager[object]:
    """A `with` block in which no `__torch_dispatch__` runs, of a mode or of a subclass."""
    return torch._C._DisableTorchDispatch()


def profiler_range(name: str) -> AbstractContextManager[object]:
    """Like torch.profiler.record_function, but nearly free when nothing is being profiled."""
    return torch._C._profiler._RecordFunctionFast(name)
