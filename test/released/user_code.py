"""A user's code, as it was written against the first release. The stored files refer to it by name.

Do not adapt this file to a later release: that it keeps working is what the tests are for.
"""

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
