"""Collectives that write to an encoded tensor.

A collective finishes after its op has returned, which is too late to encode the result, so these
are refused. The exception is a broadcast, which can send the inner tensors themselves. Collectives
that only read an encoded tensor do not come here, and send its decoded values.
"""

import hashlib
import re
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import distributed, traceable, undeclared
from torch_storage_ext.subclass import _writes
from torch_storage_ext.subclass._form import Form, Route, form_of, is_encoded


def write(
    form: Form, func: Any, written: undeclared.Written, read: Route, args: Any, kwargs: Any
) -> Any:
    targets = written(args, kwargs)
    if not any(type(target) in form.kin for target in targets):
        return read(args, kwargs)
    if distributed.is_broadcast(func) and len(targets) == 1 and not form.is_view:
        return _broadcast(func, targets[0], args[1:], kwargs)
    what = "a view of an encoded tensor" if form.is_view else f"a {form.name}"
    raise NotImplementedError(
        f"{func} writes to {what}, and the only collective that can is a broadcast of a whole "
        "tensor. Run it on the result of decode(), and copy_ that back when it has finished."
    )


def _broadcast(func: Any, wrapper: Tensor, options: Any, kwargs: Any) -> Any:
    """Gives every rank the root's inner tensors, and returns when they have arrived."""
    if not distributed.ranks_agree(_fingerprint(wrapper), options[0], wrapper.device):
        raise RuntimeError(
            f"cannot broadcast this {type(wrapper).__name__}: its metadata, or the sizes or dtypes "
            "of its inner tensors, differ between the ranks. Nothing was written. Send the whole "
            "object with torch.distributed.broadcast_object_list."
        )
    works = []

    def receive(inner: Tensor) -> Tensor:
        if is_encoded(inner):
            received: Tensor = form_of(inner).map_inner(inner, receive)
            return received
        received = inner.clone(memory_format=torch.contiguous_format)
        # As bytes, because the backends lack many of the dtypes that codes have.
        _, work = func([received.view(-1).view(torch.uint8)], *options, **kwargs)
        distributed.wait(work)
        works.append(work)
        return received

    _writes.copy_encoding(func, wrapper, receive(wrapper))
    return [wrapper], works[-1]


def _fingerprint(wrapper: Tensor) -> bytes:
    """A digest of what the ranks must already agree on: the metadata, sizes and dtypes."""

    def describe(tensor: Tensor) -> Any:
        if not traceable.is_traceable_wrapper(tensor):
            return tensor.size(), tensor.dtype
        parts, context = traceable.flatten(tensor)
        return tensor.size(), context, {name: describe(part) for name, part in parts.items()}

    # Addresses and device numbers in the text differ between ranks that agree.
    text = re.sub(r" at 0x\w+|index=\d+|:\d+'", "", repr(describe(wrapper)))
    return hashlib.sha256(text.encode()).digest()
