"""The class under test, as its `wrap` and `unwrap` functions present it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torch_storage_ext._torch import opinfo
from torch_storage_ext.testing._calls import Arguments, Call, copy_with_layout, map_once, tensors_in
from torch_storage_ext.testing._contents import Convert, guess_values
from torch_storage_ext.testing._observe import metadata
from torch_storage_ext.testing._values import (
    arithmetic_tolerance,
    close,
    describe_mismatch,
    distance,
)

# A reading further than this from the original, relative to its largest element, is not
# quantization error. Four-bit formats stay below it.
_LARGEST_ROUNDING = 0.25

# How far a result may be off, in multiples of what the class was seen to lose in wrapping.
NEVER_ROUNDED, ROUNDED_ONCE, ROUNDED_REPEATEDLY = 0, 2, 4


class NothingToCompare(Exception):
    """The call would tell nothing new about the class."""


class NotWrapped(NothingToCompare):
    """`wrap` took none of the call's tensors. The error that it raised is the `__cause__`."""


class _Held(NamedTuple):
    values: Tensor
    distance: float


@dataclass
class Rounding:
    """What the class lost of a call's arguments when it wrapped them.

    Attributes:
        size: The most that it changed any of them, as a `distance`.
        arithmetic: The arithmetic tolerance of their dtypes. A result in a wider dtype is no more
            exact than that, since the class may decode before or after the cast.
    """

    size: float = 0.0
    arithmetic: float = 0.0

    def add(self, size: float, dtype: torch.dtype) -> None:
        self.size = max(self.size, size)
        self.arithmetic = max(self.arithmetic, arithmetic_tolerance(dtype))


@dataclass
class Twins:
    """A call's arguments as plain tensors and as wrapped ones, equal in values and layout.

    Attributes:
        plain: Templates, which must be copied before a call.
        wrapped: The instances. A call may change them, so they serve for only one.
        readable: Whether the wrapped tensors were seen to hold the plain ones' values.
        misreading: What they held instead. It stays None for a tensor with a NaN or an infinity.
    """

    plain: Arguments
    wrapped: Arguments
    rounding: Rounding = field(default_factory=Rounding)
    readable: bool = True
    misreading: str | None = None

    def wrapped_by(self, wrap: Convert) -> Arguments:
        """New arguments, with another class wherever `wrapped` has the one under test."""
        pairs = zip(tensors_in(self.plain), tensors_in(self.wrapped), strict=True)
        taken = {id(plain) for plain, wrapped in pairs if type(wrapped) is not Tensor}

        def restage(tensor: Tensor) -> Tensor:
            copy = copy_with_layout(tensor)
            return wrap(copy) if id(tensor) in taken else copy

        return map_once(restage, self.plain)


@dataclass(frozen=True)
class Subject:
    wrap: Convert
    unwrap: Convert | None
    tolerance: float | None = None
    _classes: set[type] = field(default_factory=set)  # Those that `wrap` has returned so far.

    def twins(self, call: Call) -> Twins:
        """Wraps each tensor that `wrap` takes. The others, often indices, stay plain."""
        plain: dict[int, Tensor] = {}
        wrapped: dict[int, Tensor] = {}
        twins = Twins(call.arguments, call.arguments)
        refusal = None
        for tensor in call.to_wrap():
            try:
                original, wrapper = self._wrap_copy(tensor)
            except Exception as error:
                refusal = error
                continue
            held = self._held_values(wrapper, original)
            twins.rounding.add(held.distance if held else 0.0, original.dtype)
            if held is None:
                twins.readable = False
                if original.isfinite().all():  # Few encodings have a place for NaN and infinity.
                    twins.misreading = self.describe("a new instance", wrapper, original)
            elif held.distance:
                # Both sides start from what the class holds, so that its rounding is no finding.
                original = _with_values(original, held.values)
            plain[id(tensor)], wrapped[id(tensor)] = original, wrapper
        if not wrapped:
            raise NotWrapped from refusal
        twins.plain = opinfo.map_tensors(lambda t: plain.get(id(t), t), call.arguments)
        twins.wrapped = map_once(
            lambda t: wrapped[id(t)] if id(t) in wrapped else copy_with_layout(t), call.arguments
        )
        if call.repeats_functional(twins.wrapped):
            raise NothingToCompare
        return twins

    def takes(self, tensor: Tensor) -> bool:
        try:
            self._wrap_copy(tensor)
        except Exception:
            return False
        return True

    def wrap_if_lossless(self, tensor: Tensor) -> Tensor:
        """An instance with exactly these values. If there can be none, the tensor itself."""
        try:
            original, wrapper = self._wrap_copy(tensor)
        except Exception:
            return tensor
        held = self._held_values(wrapper, original)
        return wrapper if held is not None and held.distance == 0 else tensor

    def readings(self, tensor: Tensor) -> Iterator[Tensor]:
        """Plain tensors that may hold `tensor`'s values, the likeliest first."""
        if type(tensor) is Tensor:
            yield tensor
        elif self.unwrap is not None and isinstance(tensor, tuple(self._classes)):
            values = self.unwrap(tensor)
            if not isinstance(values, Tensor):
                raise TypeError(f"unwrap returned {type(values).__name__}, not a tensor")
            yield values
        else:  # An op may return another class, such as a lazy view, that `unwrap` cannot read.
            yield from guess_values(tensor, self.unwrap)

    def holds(self, tensor: Tensor, expected: Tensor, rounding: Rounding, slack: int) -> bool:
        """Whether `tensor` has the expected values, as well as its class can hold them.

        Args:
            slack: `NEVER_ROUNDED`, `ROUNDED_ONCE` or `ROUNDED_REPEATEDLY`.
        """
        # A kernel that multiplies the codes first and scales afterwards has arithmetic errors in
        # proportion to the largest element, even where a sum cancels to nearly zero.
        allowed = rounding.arithmetic if rounding.size else 0.0
        allowed = max(allowed, min(slack * rounding.size, _LARGEST_ROUNDING))
        if self.tolerance is not None:
            allowed = self.tolerance
        nearest = math.inf
        for reading in self.readings(tensor):
            if close(reading, expected, rounding.arithmetic):
                return True
            nearest = min(nearest, distance(reading, expected))
            if nearest <= allowed:
                return True
        if not slack:
            return False
        try:  # The class may have held the inputs exactly, and still round this result.
            original, wrapper = self._wrap_copy(expected)
            held = self._held_values(wrapper, original)
        except Exception:
            return False
        if held is None:  # It has no place for a NaN or an infinity, so any result will do.
            return not expected.isfinite().all()
        return self.tolerance is None and nearest <= min(slack * held.distance, _LARGEST_ROUNDING)

    def describe(self, name: str, tensor: Tensor, expected: Tensor) -> str:
        """Says how `tensor` differs from the values that it should hold."""
        readings = sorted(self.readings(tensor), key=lambda reading: distance(reading, expected))
        if not readings:
            return f"no way was found to read {name}: pass `unwrap`"
        return describe_mismatch(name, readings[0], expected)

    def _wrap_copy(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """A plain tensor and its wrapped copy. Both are contiguous if `wrap` changes layouts."""
        if tensor.layout != torch.strided:
            raise TypeError("only strided tensors are wrapped")
        try:
            wrapper = self.wrap(copy_with_layout(tensor))
            keeps_layout = metadata(wrapper) == metadata(tensor)
        except Exception:
            keeps_layout = False  # The error comes again below, unless the layout was its reason.
        if not keeps_layout:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            wrapper = self.wrap(tensor.clone())
        if not isinstance(wrapper, Tensor):
            raise TypeError(f"wrap returned {type(wrapper).__name__}, not a tensor")
        if (wrapper.shape, wrapper.dtype) != (tensor.shape, tensor.dtype):
            raise ValueError(
                f"wrap turned {tensor.dtype} {list(tensor.shape)} "
                f"into {wrapper.dtype} {list(wrapper.shape)}"
            )
        if type(wrapper) is not Tensor:
            self._classes.add(type(wrapper))
        return tensor, wrapper

    def _held_values(self, wrapper: Tensor, original: Tensor) -> _Held | None:
        """What a fresh wrapper of `original` holds. None if no reading resembles it."""
        best = _Held(original, math.inf)
        for reading in self.readings(wrapper):
            if (error := distance(reading, original)) < best.distance:
                best = _Held(reading, error)
            if error == 0:
                break
        return best if best.distance <= max(_LARGEST_ROUNDING, self.tolerance or 0) else None


def _with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """A copy of `tensor`, with its strides and offset, that holds `values`."""
    copy = copy_with_layout(tensor)
    # An expanded dimension has one element in memory, which may be written only once.
    once = tuple(slice(None) if stride else slice(1) for stride in copy.stride())
    copy[once] = values[once].to(copy)
    return copy
