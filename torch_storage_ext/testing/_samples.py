"""Chooses among an op's samples, and resizes them for a class that takes only some shapes."""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_storage_ext._torch import opinfo
from torch_storage_ext.testing._calls import Arguments, map_once, seed_torch, tensors_in

Shape = tuple[int, ...]

# All dimensions have one length, so that any two tensors fit together in a product or a sum.
_SHAPES_TO_TRY = [
    (length,) * rank
    for rank in (2, 1, 3, 4)
    for length in (8, 16, 32, 64, 128, 256, 512)
    if length**rank <= 2**20
]

# Resizing scrambles integer arguments. That is safe for these ops, which check their indices. An op
# that trusts its pivots, offsets or lengths would write out of bounds, so it is not resized.
_CHECK_THEIR_INDICES = {
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_select",
    "nn.functional.cross_entropy",
    "nn.functional.embedding",
    "nn.functional.nll_loss",
    "scatter",
    "scatter_add",
    "take",
    "take_along_dim",
}

# For each sample that is wanted, this many are looked at in the search for substitutes.
_SEARCH_WIDTH = 8


class Sample(NamedTuple):
    """Names one of an op's samples, in a way that a repro script can repeat."""

    number: int
    shape: Shape | None = None  # What it was resized to, if it was.

    def arguments(self, samples: list[Arguments]) -> Arguments:
        original = samples[self.number]
        return original if self.shape is None else _resized(original, self.shape)


def load_samples(info: Any, dtype: torch.dtype, device: str) -> list[Arguments]:
    """An op's samples, which are the same in every process."""
    seed_torch(accelerators=device != "cpu")
    random.seed(0)
    np.random.seed(0)
    return list(opinfo.samples(info, dtype, device))


def spread(count: int, limit: int) -> list[int]:
    """Up to `limit` evenly spaced indices. An op's first samples tend to be alike, and trivial."""
    return sorted({index * count // limit for index in range(limit)}) if count else []


def substitutes(
    op: str, samples: list[Arguments], limit: int, shape: Shape | None
) -> Iterator[Sample]:
    """What to try in place of the samples that `wrap` refused: other ones, then resized ones."""
    first = spread(len(samples), limit)
    others = [n for n in spread(len(samples), _SEARCH_WIDTH * limit) if n not in first]
    yield from map(Sample, others)
    for number in first + others if shape else ():
        if op in _CHECK_THEIR_INDICES or not _has_indices(samples[number]):
            yield Sample(number, shape)


def _has_indices(arguments: Arguments) -> bool:
    tensors = tensors_in(arguments)
    return any(t.dtype in (torch.int32, torch.int64) for t in tensors[1:] if t.dim() > 0)


def find_shape(takes: Callable[[Tensor], bool], dtype: torch.dtype, device: str) -> Shape | None:
    """A small shape that `wrap` takes, of a matrix if possible."""
    generator = torch.Generator().manual_seed(0)
    for shape in _SHAPES_TO_TRY:
        if takes(torch.rand(shape, generator=generator).to(device, dtype)):
            return shape
    return None


def _resized(arguments: Arguments, shape: Shape) -> Arguments:
    """Resizes the arguments to `shape`. A tensor of lower rank, such as a bias, keeps its rank.

    The new elements are drawn from the old ones, so they stay within the op's domain. The result
    need not be a valid call, because a call that plain tensors refuse is dropped later.
    """
    least_rank = min([len(shape), *(tensor.dim() for tensor in tensors_in(arguments)[:1])])
    generator = torch.Generator().manual_seed(0)

    def resize(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return tensor
        size = shape if tensor.dim() >= least_rank else shape[: tensor.dim()]
        picks = torch.randint(tensor.numel(), size, generator=generator)
        return tensor.flatten()[picks.to(tensor.device)].clone()

    return map_once(resize, arguments)
