"""`WrapperTensor`: what a subclass declares, and how it is built, traced and copied."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext._torch import composites, transforms, views, wrappers
from torch_storage_ext._torch.compile_hooks import CompileHooks, equate_layouts, is_empty_fake
from torch_storage_ext._torch.dynamo import never_traced, outside_dynamo, set_tracer
from torch_storage_ext.subclass import (
    _compiled_views,
    _composites,
    _gradients,
    _views,
    _writes,
    routes,
)
from torch_storage_ext.subclass._form import Form, LazyView
from torch_storage_ext.subclass.guarded import GuardedTensor, with_math_bits

_Self = TypeVar("_Self", bound="WrapperTensor")
_Override = TypeVar("_Override", bound=Callable[..., Any])


class WrapperTensor(CompileHooks, GuardedTensor):
    """A base class for tensors that hold other tensors.

    >>> class Mine(WrapperTensor):
    ...     pass
    >>> Mine(torch.ones(2)) + 1
    Mine(tensor([2., 2.]))

    Such a class is *transparent*: each op runs on `.inner`, and its results are wrapped again.
    A class that has several inner tensors, or defines `decode`, is *encoded*: an op runs on the
    decoded values and returns plain tensors, and writes need `encode` or an override.

    >>> class Scaled(WrapperTensor):
    ...     inner_names = ("codes", "scale")
    ...     def decode(self):
    ...         return self.codes * self.scale
    >>> Scaled(torch.tensor([1, 2]), torch.tensor(0.5), dtype=torch.float32).sum()
    tensor(1.5000)

    The constructor takes the inner tensors and then the metadata, by position or by name. An
    encoded class may also give `size`, `stride` and `dtype`, which default to those of its first
    inner tensor. For autograd, a transparent wrapper is a view of the tensor that it was given;
    `requires_grad=True` makes it a leaf instead. A subclass may define `__new__` with another
    signature, since ops do not call it. To work with accelerate's offloading, that must still take
    `cls(wrapper, requires_grad=...)`.

    The constructor shares the tensors' memory, except that an encoded class copies an activation.
    Autograd notices a write to any attribute in `inner_names`. A tensor has only one version
    counter, so of the tensors that you passed, it notices a write to the first alone.

    Attributes:
        inner_names: The attributes that hold tensors. In an encoded class some may be None.
        metadata_names: The attributes that hold anything else. A result takes them from the op's
            first wrapper. A class attribute of the same name is the default.
    """

    inner_names: ClassVar[tuple[str, ...]] = ("inner",)
    metadata_names: ClassVar[tuple[str, ...]] = ()

    _form: ClassVar[Form]
    _overrides: ClassVar[dict[Any, Callable[..., Any]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_declarations(cls)
        cls._form = Form(cls)
        cls._overrides = {}
        _composites.intercept(cls._form)  # It may inherit overrides from several bases.

    @outside_dynamo
    def __new__(
        cls: type[_Self],
        *values: Any,
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool | None = None,
        **named: Any,
    ) -> _Self:
        if transforms.in_transform():
            _check_untransformed(cls, [*values, *named.values()])
            options = {"size": size, "stride": stride, "dtype": dtype, **named}
            with transforms.outside_transforms():
                return WrapperTensor.__new__(cls, *values, requires_grad=requires_grad, **options)
        if requires_grad is not None and not named and [*map(type, values)] == [cls]:
            # Libraries rebuild a parameter as `type(p)(data, requires_grad=...)`.
            return torch.nn.Parameter(values[0], requires_grad)  # type: ignore[return-value]
        form = cls._form
        parts = form.bind(values, named)
        if form.is_transparent and (size, stride, dtype) != (None, None, None):
            raise TypeError(
                f"{cls.__name__} has the size, stride and dtype of the tensor that it wraps; "
                "define decode() for a class whose values differ from that tensor's"
            )
        wrapper: _Self
        if not form.is_transparent:
            for name in cls.inner_names:
                if parts[name] is not None:
                    parts[name] = _gradients.without_history(parts[name])
            wrapper = form.assemble(parts, size, stride, dtype)
            _join_versions(wrapper)
        elif requires_grad is None:
            _compiled_views.watch_graph()
            wrapper = _views.wrap(form, parts, parts.pop(cls.inner_names[0]))
        else:
            inner = parts.pop(cls.inner_names[0]).detach()
            wrapper = form.around(inner, parts)
            _C.follow_version(wrapper, inner)
        return wrapper.requires_grad_() if requires_grad else wrapper  # type: ignore[no-any-return]

    @outside_dynamo
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def implements(cls, *ops: Any) -> Callable[[_Override], _Override]:
        """Overrides dispatcher ops, for this class and its subclasses.

        >>> class Mine(WrapperTensor):
        ...     pass
        >>> @Mine.implements(torch.ops.aten.sum)
        ... def _(func, tensor, *args, **kwargs):
        ...     return func(tensor.inner, *args, **kwargs)
        >>> Mine(torch.ones(2)).sum()
        tensor(2.)

        The function gets the overload and its arguments, and may return `NotImplemented` for the
        default. Its result's aliasing is corrected for it, and its derivatives are the op's. A view
        that an override made takes a write only if it shares the inner tensors that the write
        changes, and no element outside the view depends on them.

        To override an op that torch makes of others, the class is given a `__torch_function__`.
        When a derivative is needed, torch's parts run as well in order to record it, except for an
        ordinary `linear`. Outside inference mode, torch runs only the parts in these cases:

        - The op may return a view or write to an argument, as `reshape` and `to` may.
        - A derivative is needed, and the op draws random numbers or updates running statistics.
        - The call is inside a `torch.func` transform, or inside another of torch's C++ ops.
        - The class defines its own `__torch_function__`.
        - The call comes from a Python function of torch's, such as `F.layer_norm`, and is either
          compiled or on a torch that lacks `torch.overrides.redispatch_function`.

        Args:
            ops: Overloads, such as `aten.sum.default`, or all of an op's, such as `aten.sum`. An op
                that torch makes of others may also be named by its function, such as `F.linear`.
        """
        named = [composites.op_named_by(op) for op in ops]
        for op, found in zip(ops or [None], named or [None], strict=True):
            if found is None:
                raise TypeError(f"implements() takes ops such as torch.ops.aten.mm, not {op!r}")

        def register(override: _Override) -> _Override:
            cls._overrides.update(dict.fromkeys(named, override))
            stale = [cls]  # This grows as the loop finds subclasses.
            for each in stale:
                each._form.routes.clear()
                _composites.intercept(each._form)
                stale += each.__subclasses__()
            return override

        return register

    def decode(self) -> Tensor:
        """The values that this tensor stands for, outside autograd. Encoded classes define it.

        Like `detach()`, it may share this tensor's memory and has no history. Use `unwrap()` in a
        computation that needs gradients.
        """
        if not self._form.is_transparent:
            raise NotImplementedError(
                f"{type(self).__name__} has several inner tensors, so it must define decode() to "
                "say what they stand for, or override each op that it is used with"
            )
        inner: Tensor = getattr(self, self.inner_names[0])
        return inner

    def encode(self: _Self, values: Tensor) -> _Self:
        """A new tensor that stands for `values`, and is encoded as this one is.

        An encoded class may define this, and then takes writes: the op runs on the decoded values,
        and the inner tensors of `encode`'s result are copied into this tensor's. The result must
        therefore have this tensor's metadata, and inner tensors of the same sizes and dtypes.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define encode()")

    def unwrap(self) -> Tensor:
        """The values as a plain tensor, with gradients flowing through.

        For a transparent class it is a view of this tensor, and for an encoded one a copy.
        """
        return _gradients.unwrap(self)

    @classmethod
    @with_math_bits
    @never_traced
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tracer = set_tracer(None)
        try:
            form = cls._form
            route = form.routes.get(func)
            if route is None:
                route = form.routes[func] = routes.choose(form, func, EncodedView._form)
            return _C.lend_version(_C.call_with_math_bits(route, args, kwargs or {}))
        finally:
            set_tracer(tracer)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # `flatten_state_dict` stores this context in files, so its shape must not change.
        form = self._form
        context = tuple(form.metadata(self).items()), None if form.is_transparent else self.dtype
        return list(form.inner_tensors(self)), context

    @classmethod
    def __tensor_unflatten__(
        cls: type[_Self], inner: dict[str, Tensor], context: Any, size: Any, stride: Any
    ) -> _Self:
        metadata, dtype = context
        parts = cls._form.bind((), dict.fromkeys(cls.inner_names) | inner | dict(metadata))
        wrapper: _Self = cls._form.assemble(parts, size, stride, dtype)
        if cls._form.is_transparent:
            _compiled_views.watch_graph()
            only = wrapper.decode()
            equate_layouts(only, size, stride)
            # An inner tensor that was loaded from a file may have other strides than `stride`.
            if type(only) is Tensor:
                _C.follow_inner(wrapper, only)
        elif is_empty_fake(first := next(iter(inner.values())), size):
            # torch.compile resizes the storage of an empty fake, which a guarded one would refuse.
            # The shadow of a fake tensor's storage is not guarded.
            _C.shadow_inner(wrapper, first)
        _join_versions(wrapper)
        return wrapper

    def _inner_with_same_layout(self) -> Tensor | None:
        return self.decode() if self._form.is_transparent else None

    def _alike_view_of(self, base: Tensor) -> Tensor | None:
        if views.elements_of(self) != views.elements_of(base):
            return None
        if type(base) is type(self):
            return base
        fits = _views.is_window(self, base)
        return _views.in_layers(_views.peel(self)[0], base) if fits else None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrappers.reduce_wrapper(self)

    @outside_dynamo
    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if self._form.is_transparent:
            # copy.copy passes the original's own inner tensor. Detach it, so that an op such as
            # `t_` on one of the two wrappers does not change the other.
            inner = self.decode().detach()
            setattr(self, self.inner_names[0], inner)
            _C.follow_inner(self, inner)
        _join_versions(self)

    @GuardedTensor.data.setter  # type: ignore[attr-defined, untyped-decorator]
    def data(self, other: Tensor) -> None:
        form = self._form
        if isinstance(other, Tensor) and type(other) is not type(self):
            if form.is_transparent:
                other = form.around(other.detach(), form.metadata(self))
            elif form.can_encode:
                with transforms.no_autocast():
                    other = _writes.encoded_like(self, other.detach().clone())
        GuardedTensor.data.__set__(self, other)  # type: ignore[attr-defined]
        _C.lend_version(self)

    @outside_dynamo
    def __repr__(self) -> str:  # type: ignore[override]
        fields = [repr(getattr(self, name)) for name in self.inner_names]
        fields += [f"{name}={getattr(self, name)!r}" for name in self.metadata_names]
        if self.grad_fn is not None:
            fields.append(f"grad_fn=<{self.grad_fn.name()}>")
        elif self.requires_grad:
            fields.append("requires_grad=True")
        return f"{type(self).__name__}({', '.join(fields)})"

    # torch's versions of the methods below either refuse subclasses or read the wrapper's storage.

    @outside_dynamo
    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else format(str(self), spec)

    @outside_dynamo
    def tolist(self) -> Any:
        return _gradients.values_of(self).tolist()

    @outside_dynamo
    def numpy(self, *, force: bool = False) -> Any:
        array = self._exported().numpy(force=force)
        if not self._form.is_transparent:
            array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    @outside_dynamo
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("copy") is False and not self._form.is_transparent:
            raise BufferError(f"a {type(self).__name__} can only be exported as a decoded copy")
        capsule = self._exported().__dlpack__(*args, **kwargs)
        if not (self._form.is_transparent or kwargs.get("copy")):
            _C.mark_as_read_only_copy(capsule)
        return capsule

    def _exported(self) -> Tensor:
        """The values. They keep `requires_grad`, so torch refuses to export them if it is set."""
        return _gradients.values_of(self).detach().requires_grad_(self.requires_grad)


WrapperTensor._form = Form(WrapperTensor)


def _check_untransformed(cls: type, parts: list[Any]) -> None:
    if any(isinstance(part, Tensor) and transforms.is_transformed(part) for part in parts):
        raise RuntimeError(
            f"a {cls.__name__} cannot be made from a tensor inside vmap, grad, jvp or another "
            "torch.func transform. Make it outside, and pass it to the transformed function."
        )


def _join_versions(wrapper: WrapperTensor) -> None:
    """See Note [One version for a wrapper and its inner tensors] in csrc/python/view_bindings.cpp.

    The counter is that of the first inner tensor, which the caller may still hold and write to.
    """
    for name in wrapper.inner_names:
        if (first := getattr(wrapper, name)) is not None:
            if not first.is_inference():
                _C.follow_version(wrapper, first)
            break
    _C.lend_version(wrapper)


def _check_declarations(cls: type[WrapperTensor]) -> None:
    for declaration in ("inner_names", "metadata_names"):
        names = getattr(cls, declaration)
        if not (isinstance(names, tuple) and all(isinstance(name, str) for name in names)):
            raise TypeError(f"{declaration} must be a tuple of strings, not {names!r}")
    if not cls.inner_names:
        raise ValueError("inner_names must name at least one tensor")
    names = cls.inner_names + cls.metadata_names
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{cls.__name__} declares {name!r} twice")
        # `inner` is the default name, although `Tensor` has such a method.
        if name != "inner" and hasattr(WrapperTensor, name):
            raise ValueError(f"{cls.__name__} cannot declare {name!r}: tensors have that already")


class EncodedView(LazyView, WrapperTensor):
    """A view of an encoded tensor, for the view ops that its class does not override.

    It decodes its base each time it is used, so it holds no more memory and sees later writes.
    Stored pickles name this class by its module, so it must stay here.
    """

    inner_names = ("base",)
    metadata_names = ("offset",)


# This is safe for `torch.load(weights_only=True)`. A view runs only the code of its base's class,
# which the user still has to allow.
torch.serialization.add_safe_globals([EncodedView])
