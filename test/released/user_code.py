"""A user's code, as it was written against a release. The stored files refer to it by name.

Do not adapt this file to a later release: that it keeps working is what the tests are for.
"""

import dataclasses
import enum
from typing import NamedTuple

import torch
from torch import nn

import torch_storage_ext as tse

aten = torch.ops.aten


class Clear(tse.WrapperTensor):
    metadata_names = ("label",)
    label = "none"


class Coded(tse.WrapperTensor):
    inner_names = ("codes", "scale")
    metadata_names = ("shift",)

    def decode(self):
        return self.codes * self.scale + self.shift


class HandWritten(torch.Tensor):
    def __new__(cls, inner):
        return tse.make_wrapper_subclass(
            cls, inner.size(), inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        out = func(*(x.inner if isinstance(x, cls) else x for x in args), **(kwargs or {}))
        return tse.return_and_correct_aliasing(func, args, kwargs, cls(out))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.lm_head = nn.Linear(4, 2)

    def forward(self, x):
        return self.lm_head(self.body(x).tanh())


class Faulty(tse.WrapperTensor):
    """Its `sin` is wrong, and it refuses `floor`."""


@Faulty.implements(aten.sin.default)
def wrong_sine(func, tensor):
    return type(tensor)(tensor.inner.cos())


@Faulty.implements(aten.floor.default)
def refuse(func, tensor):
    raise NotImplementedError("no floor")


def inner_of(tensor):
    return tensor.inner


class Rounding(enum.Enum):
    NEAREST = "nearest"


class Block(NamedTuple):
    rows: int
    columns: int


@dataclasses.dataclass
class Recipe:
    rounding: Rounding
    block: Block


def state_with_every_kind_of_entry():
    values = torch.arange(6.0).view(2, 3)
    coded = Coded(values.to(torch.int8), torch.tensor(0.5), 1, dtype=torch.float32)
    buffer = torch.arange(8.0)
    state = nn.BatchNorm1d(2).state_dict()  # It has the version of its module.
    state.update(
        clear=Clear(values.clone().t(), Recipe(Rounding.NEAREST, Block(1, 3))),
        nested=Clear(Coded(torch.ones(2), torch.tensor(2.0), 0)),
        coded=coded,
        tied=coded,
        coded_row=coded[1],
        left=buffer[:5],
        right=buffer[3:],
        extra={
            "plain": [None, True, 1, 0.5, "text", b"bytes"],
            "containers": ((1,), {2}, frozenset({3}), torch.Size([4])),
            "torch": [torch.bfloat16, torch.strided, torch.channels_last, torch.device("cpu")],
        },
    )
    return state
