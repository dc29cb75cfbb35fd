"""Storage ops. They are implemented in csrc/storage.cpp, once for all devices."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.types import Device

from torch_storage_ext._native import native

_TensorType = TypeVar("_TensorType", bound=Tensor)


@native
def storage_use_count(x: Tensor | UntypedStorage) -> int:
    """Counts the C++ owners of a storage.

    >>> x = torch.ones(4)
    >>> view = x[1:]
    >>> storage_use_count(x)
    2

    The storage's Python object is not counted, so `untyped_storage()` never changes the answer.
    Nor is a second Python name or a DLPack export, so a count of 1 does not prove sole access.
    """


@native
def storage_id(x: Tensor | UntypedStorage) -> int:
    """Names a storage with a number that this process never gives to another.

    >>> x = torch.ones(4)
    >>> storage_id(x) == storage_id(x[1:]), storage_id(x) == storage_id(x.clone())
    (True, False)

    The number survives a resize. Asking keeps nothing alive and touches no data. A copy-on-write
    clone, a second storage over the same bytes and a wrapper subclass each have their own number.
    """


@native
def unsafe_set_storage_(tensor: _TensorType, source: Tensor | UntypedStorage) -> _TensorType:
    """Makes `tensor` use the storage of `source`, and changes nothing else about it.

    >>> unsafe_set_storage_(torch.zeros(2), torch.arange(4.0))
    tensor([0., 1.])

    A tensor with data refuses a source that is too small, has no data or is on another device.
    When its storage changes, its version is bumped. Wrapper and fake tensors take any storage. The
    exception is a wrapper from `make_wrapper_subclass` or `WrapperTensor`: if reading the source
    could crash it, it gets a stand-in storage that raises when it is read.

    What remains unsafe: the bytes are reinterpreted in `tensor`'s dtype, its views stay with the
    old storage, and autograd does not learn that `tensor` and `source` now alias. Threads may race
    with each other in this call, but not with a kernel that is reading `tensor`.
    """


@native
def data_ptr(x: Tensor | UntypedStorage) -> int:
    """The address of the first element, unsigned and safe to write through.

    >>> x = torch.ones(4)
    >>> data_ptr(x[1:]) - data_ptr(x)
    4

    A copy-on-write tensor makes its copy first. The address is 0 when there are no elements.

    Raises:
        RuntimeError: `x` has no address: it is a wrapper, meta, fake or freed tensor, or on MPS.
    """


@native
def const_data_ptr(x: Tensor | UntypedStorage) -> int:
    """`data_ptr` for reading only: a copy-on-write tensor goes on sharing its memory.

    >>> x = torch.ones(4)
    >>> const_data_ptr(x) == data_ptr(x)
    True
    """


@native
def pointer_table(
    tensors: Iterable[Tensor | UntypedStorage],
    *,
    dtype: torch.dtype = torch.uint64,
    device: Device = None,
) -> Tensor:
    """The `data_ptr` of each tensor, as a tensor to pass to a kernel.

    >>> a, b = torch.ones(4), torch.ones(2)
    >>> pointer_table([a, b]).tolist() == [data_ptr(a), data_ptr(b)]
    True

    The table does not keep the tensors alive.

    Args:
        dtype: `torch.uint64`, or `torch.int64` for the same bits in a type with more ops.
        device: Where the table goes. The default is the device that the tensors are on.
    """
