"""Finds the data and the values of a tensor whose class we know nothing about."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from torch_storage_ext._torch import opinfo, traceable
from torch_storage_ext._torch.memory import element_holders
from torch_storage_ext._torch.wrappers import without_torch_function
from torch_storage_ext.storage import const_data_ptr, storage_id
from torch_storage_ext.testing._calls import tensors_in

Convert = Callable[[Tensor], Tensor]

# The methods by which DTensor, torchao's classes and WrapperTensor give a plain tensor.
_UNWRAPPING_METHODS = ("full_tensor", "get_original_weight", "dequantize", "decode")


def storage_of(tensor: Tensor) -> int | None:
    """The id of the storage that torch sees. Sparse tensors have none."""
    try:
        return storage_id(tensor)
    except RuntimeError:
        return None


def _holds_data(tensor: Tensor) -> bool:
    if not opinfo.dispatches_to_python(tensor):
        return True
    try:
        return const_data_ptr(tensor) != 0
    except RuntimeError:
        return False


def named_parts(tensor: Tensor) -> dict[str, Tensor] | None:
    """The tensors that a wrapper is made of. None for a tensor with memory of its own."""
    if traceable.is_traceable_wrapper(tensor):
        attributes, _ = traceable.flatten(tensor)
    elif _holds_data(tensor):
        return None
    else:
        slots = [name for cls in type(tensor).__mro__ for name in vars(cls).get("__slots__", ())]
        attributes = {name: getattr(tensor, name, None) for name in slots} | vars(tensor)
    return {
        name if isinstance(value, Tensor) else f"{name}[{index}]": part
        for name, value in attributes.items()
        for index, part in enumerate(tensors_in(value))
    }


def holders(tensor: Tensor, outer: tuple[int, ...] = ()) -> list[Tensor]:
    """The tensors with memory of their own that make up `tensor`."""
    parts = named_parts(tensor)
    if parts is None:
        return element_holders(tensor)
    outer = (*outer, id(tensor))  # A view may point back to its base, and the base to its views.
    return [
        holder
        for part in parts.values()
        if id(part) not in outer
        for holder in holders(part, outer)
    ]


def payload(tensor: Tensor) -> list[Tensor]:
    """The holders that look like the elements themselves, and not like a scale or a mask."""
    return [h for h in holders(tensor) if (h.shape, h.dtype) == (tensor.shape, tensor.dtype)]


def _first_payload(tensor: Tensor) -> Tensor:
    holder = payload(tensor)[0]
    if type(holder) is Tensor:
        return holder
    with without_torch_function():
        return holder.as_subclass(Tensor)


def _copied_out(tensor: Tensor) -> Tensor:
    plain = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    plain.copy_(tensor)
    return plain


def unwrapping_methods(cls: type, *more_names: str) -> list[Convert]:
    """The methods of `cls` whose names suggest that they give an instance's values."""
    return [
        method
        for name in (*_UNWRAPPING_METHODS, *more_names)
        if (method := getattr(cls, name, None)) and method != getattr(Tensor, name, None)
    ]


def guess_values(tensor: Tensor, unwrap: Convert | None) -> Iterator[Tensor]:
    """Plain tensors that may hold `tensor`'s values, the likeliest first.

    The later guesses run the class's own code, which may be faulty, so each guess is made only
    when the caller asks for it.
    """
    methods = [partial(method, tensor) for method in unwrapping_methods(type(tensor))]
    if unwrap is not None:
        methods.append(partial(unwrap, tensor))
    for read in (partial(_first_payload, tensor), *methods, partial(_copied_out, tensor)):
        reading = None
        with contextlib.suppress(Exception):
            reading = read()
        if type(reading) is Tensor and reading.shape == tensor.shape:
            yield reading
