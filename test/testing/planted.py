"""A correct wrapper subclass, and one with a fault planted in each of several ops."""

import ctypes
import os
import sys
import time
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from torch_storage_ext import WrapperTensor

aten = torch.ops.aten


class Boxed(torch.Tensor):
    """Follows torch's recipe, so it has the faults of torch's `return_and_correct_aliasing`."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride(),
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=inner.device,
        )

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"{type(self).__name__}({self.inner})"

    def read(self):
        return self.inner

    @classmethod
    def compute(cls, func, args, kwargs):
        inner_args, inner_kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return return_and_correct_aliasing(func, args, kwargs, cls.compute(func, args, kwargs))


class Faulty(Boxed):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.contiguous and args[0].is_contiguous():
                return args[0].detach()
            if func is torch.Tensor.unsqueeze:
                return args[0].clone().unsqueeze(args[1])
            if func is torch.Tensor.neg_:
                torch.neg_(args[0].inner)
                return args[0]
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        x = args[0]
        if func is aten.t.default:  # The inner tensors alias, and torch is not told.
            return cls(x.inner.t())
        if func is aten.permute.default:  # torch is told, and the inner tensors do not alias.
            out = cls(x.inner.permute(args[1]))
            out.inner = out.inner.clone()
            return return_and_correct_aliasing(func, args, {}, out)
        if func is aten.alias_copy.default:
            return cls(x.inner)
        if func is aten.sin.default:
            return cls(x.inner.sin() + 0.01)
        if func is aten.cos.default:
            return cls(x.inner.cos().double())
        if func is aten.tan_.default:
            torch.autograd.graph.increment_version(x)
        if func is aten.exp.default:
            ctypes.string_at(0)
        if func is aten.log.default:
            time.sleep(600)
        if func is aten.sqrt.default:
            os._exit(3)
        if func is aten.floor.default:
            raise NotImplementedError("no floor")
        return super().__torch_dispatch__(func, types, args, kwargs)


class Rounded(Boxed):
    """Keeps eight bits and a scale, under names that say nothing."""

    def __init__(self, inner):
        if not inner.is_floating_point() or inner.numel() == 0:
            raise ValueError("only floats")
        self.step = float(inner.abs().max().clamp(min=1e-9)) / 127
        self.codes = (inner / self.step).round().to(torch.int8)

    def read(self):
        return self.codes * self.step

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.copy_.default and not isinstance(args[0], cls):
            return args[0].copy_(args[1].read())
        if func._schema.is_mutable or func.is_view:
            raise NotImplementedError(func)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        out = func(*args, **kwargs)
        if not out.is_floating_point() or out.numel() == 0:
            return out
        return cls(out * 1.2 if func is aten.neg.default else out)


class Int4(WrapperTensor):
    """A sound weight format that takes few shapes: matrices whose rows are groups of 32."""

    inner_names = ("packed", "scales")

    @classmethod
    def quantize(cls, weight):
        if weight.dim() != 2 or not weight.is_floating_point() or weight.shape[1] % 32:
            raise ValueError("only matrices with whole groups")
        groups = weight.unflatten(1, (-1, 32))
        scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-9) / 7
        codes = ((groups / scales).round() + 8).to(torch.uint8)
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        return cls(packed, scales, size=weight.shape, dtype=weight.dtype)

    def nibbles(self):
        return [self.packed & 15, self.packed >> 4]

    def decode(self):
        codes = torch.stack(self.nibbles(), -1).flatten(2).to(self.scales.dtype)
        return ((codes - 8) * self.scales).flatten(1)


class SlopedInt4(Int4):
    """Its kernel for a weight that meets plain activations is 15% off, and so is its `neg`."""


@SlopedInt4.implements(aten.mm.default)
def _(func, activations, weight):
    if isinstance(activations, Int4):
        return NotImplemented
    return func(activations, weight.decode()) * 1.15


@SlopedInt4.implements(aten.neg.default)
def _(func, tensor):
    return SlopedInt4.quantize(tensor.decode() * -1.15)


class SwappedInt4(Int4):
    def nibbles(self):
        return super().nibbles()[::-1]


class Doubled(Boxed):
    """Holds its values halved. It has a fault for each optional check, and none without them."""

    factor = 1  # The default, which a copy falls back on if the instance's own is lost.

    def __init__(self, inner):
        self.inner, self.factor = inner / 2, 2

    def read(self):
        return self.inner * self.factor

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        tensor = cls(parts["inner"])
        tensor.inner = parts["inner"]
        del tensor.factor
        return tensor

    def __getstate__(self):
        return {"inner": self.inner}

    @classmethod
    def compute(cls, func, args, kwargs):
        if func is aten.tanh_backward.default:
            return super().compute(aten.sigmoid_backward.default, args, kwargs)
        return super().compute(func, args, kwargs)


def run_in_process(repro):
    """Runs a repro script without the seconds that a fresh interpreter would cost."""
    with (
        mock.patch("sys.path", list(sys.path)),
        warnings.catch_warnings(),
        torch.random.fork_rng([]),
    ):
        warnings.simplefilter("ignore")
        exec(repro, {})
