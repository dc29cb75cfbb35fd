"""The subclasses under test, and what the tests ask about them."""

import torch
from torch.utils._pytree import tree_map_only

import torch_storage_ext as tse


class Book(torch.Tensor):
    """A hand-written wrapper, as torch's tutorials have it, that uses our two functions."""

    make = staticmethod(tse.make_wrapper_subclass)
    correct = staticmethod(tse.return_and_correct_aliasing)

    def __new__(cls, inner, size=None, stride=None):
        return cls.make(
            cls,
            inner.size() if size is None else size,
            strides=inner.stride() if stride is None else stride,
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=inner.device,
        )

    def __init__(self, inner, size=None, stride=None):
        self.inner = inner

    def __repr__(self):
        return f"{type(self).__name__}({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["inner"], size, stride)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda w: w.inner, (args, kwargs or {}))
        out = tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))
        return cls.correct(func, args, kwargs, out)


class Unguarded(torch.Tensor):
    """The same with torch's constructor and a slot, and not traceable: only the import changed."""

    __slots__ = ("inner",)

    make = staticmethod(torch.Tensor._make_wrapper_subclass)
    correct = Book.correct
    __new__, __init__, __repr__ = Book.__new__, Book.__init__, Book.__repr__
    __torch_dispatch__ = vars(Book)["__torch_dispatch__"]


class Mine(tse.WrapperTensor):
    pass


class Scaled(tse.WrapperTensor):
    inner_names = ("codes", "scale")
    metadata_names = ("shift",)
    shift = 0

    def decode(self):
        return self.codes * self.scale + self.shift


def scaled(*size):
    codes = torch.arange(torch.Size(size).numel(), dtype=torch.int8).view(size)
    return Scaled(codes, torch.tensor(0.5), dtype=torch.float32)


class Rows(tse.WrapperTensor):
    """Takes writes. Its scales are powers of two, so small integers are encoded exactly."""

    inner_names = ("codes", "scales")

    @classmethod
    def of(cls, matrix):
        scales = (matrix.abs().amax(1, keepdim=True).clamp(min=1) / 127).log2().ceil().exp2()
        return cls((matrix / scales).round().to(torch.int8), scales, dtype=matrix.dtype)

    def decode(self):
        return self.codes * self.scales

    def encode(self, values):
        return self.of(values)


def linear_with(weight, requires_grad=False):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight = torch.nn.Parameter(weight, requires_grad)
    return layer


def aliases(a, b):
    return tse.storage_id(a) == tse.storage_id(b)


def layout(tensor):
    return tuple(tensor.size()), tensor.stride(), tensor.storage_offset()


def values(tensor):
    return tensor.tolist() if type(tensor) is torch.Tensor else values(tensor.inner)
