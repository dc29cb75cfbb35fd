"""How near one plain tensor's values are to another's."""

import math

import torch
from torch import Tensor

# These are looser than assert_close's defaults, because a class may order a sum differently.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def arithmetic_tolerance(dtype: torch.dtype) -> float:
    """The relative error that another order of operations explains. It is 0 for integers."""
    return _TOLERANCES.get(dtype.to_real(), 0.0)


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor


def _matches(actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    expected = _dense(expected)
    actual = _dense(actual).to(expected)
    if not arithmetic_tolerance(expected.dtype):
        return actual == expected
    return torch.isclose(actual, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


def close(actual: Tensor, expected: Tensor, least_tolerance: float = 0.0) -> bool:
    """Whether each element is right, up to the order of operations."""
    tolerance = max(arithmetic_tolerance(expected.dtype), least_tolerance)
    return actual.shape == expected.shape and bool(_matches(actual, expected, tolerance).all())


def distance(actual: Tensor, expected: Tensor) -> float:
    """The largest error, relative to the largest finite element."""
    if actual.shape != expected.shape:
        return math.inf
    equal = _matches(actual, expected, 0.0)
    if equal.all():
        return 0.0
    if not arithmetic_tolerance(expected.dtype):
        return math.inf
    expected = _dense(expected)
    error = (_dense(actual).to(expected) - expected).abs().masked_fill(equal, 0).max()
    largest = expected.abs().nan_to_num(0, 0, 0).max()
    return float((error / largest).nan_to_num(math.inf, math.inf))


def describe_mismatch(name: str, actual: Tensor, expected: Tensor) -> str:
    if actual.shape != expected.shape:
        return f"{name} does not unwrap to shape {tuple(expected.shape)}"
    matches = _matches(actual, expected, arithmetic_tolerance(expected.dtype))
    start = int(matches.flatten().byte().argmin())

    def preview(tensor: Tensor) -> str:
        return ", ".join(f"{x:.6g}" for x in _dense(tensor).flatten()[start : start + 3].tolist())

    return f"{name} holds [{preview(actual)}] from element {start}, not [{preview(expected)}]"
