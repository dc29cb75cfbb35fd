"""Views across the boundary of a transparent wrapper: into it when it is made, and out of `unwrap`.

A tensor, a wrapper of it and the result of `unwrap()` are the same memory, so they are views of
each other for autograd. It then follows a write to one into the history of the others, as it does
for `t.view_as(t)`. To do so it *replays* a view: it makes the view again from the base after a
write, and it makes the same view of the base's gradient and of its tangent.

Wrappers can nest. A tensor's *layers* are the transparent wrappers around its *core*.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext._torch import transforms, views
from torch_storage_ext.subclass._form import Form, is_dense

# Each wrapper's class and metadata, from the outside in. Autograd keeps these, so they must hold
# neither a wrapper nor an inner tensor, whose memory would then live as long as the graph.
Layers = tuple[tuple[Form, dict[str, Any]], ...]


def wrap(form: Form, metadata: dict[str, Any], tensor: Tensor) -> Any:
    """A wrapper that is a view of `tensor`."""
    if not _C.views_are_tracked():
        return form.around(tensor.detach() if tensor.requires_grad else tensor, metadata)
    # The wrapper gets a tensor object of its own, so that `t_` on one leaves the other alone.
    wrapper = form.around(tensor.detach(), metadata)
    layers, core = peel(tensor)
    return _as_view(wrapper, ((form, metadata), *layers), tensor, layers, core)


def unwrap(wrapper: Any) -> Tensor:
    """A view of `wrapper` without its outer layer."""
    layers, core = peel(wrapper)
    values: Tensor = wrapper.decode().detach()
    return _as_view(values, layers[1:], wrapper, layers, core) if _C.views_are_tracked() else values


def peel(tensor: Any) -> tuple[Layers, Tensor]:
    """The layers and the core."""
    layers: Layers = ()
    while type(tensor) is not Tensor:
        form = getattr(type(tensor), "_form", None)
        if not (isinstance(form, Form) and form.is_transparent):
            break
        layers += ((form, form.metadata(tensor)),)
        tensor = getattr(tensor, form.cls.inner_names[0])
    return layers, tensor


def in_layers(layers: Layers, tensor: Tensor) -> Tensor:
    """A view of `tensor` that has these layers in place of its own."""
    if transforms.is_transformed(tensor):
        return tensor.view_as(tensor)  # A batched gradient cannot be wrapped, and serves as it is.
    own_layers, core = peel(tensor)
    view = core.detach()
    for form, metadata in reversed(layers):
        view = form.around(view, metadata)
    return _as_view(view, layers, tensor, own_layers, core)


def with_history_of(tensor: Tensor, source: Tensor) -> Tensor:
    """`tensor`, which has the values of `source` and no history, now passing its gradient there."""
    return _linked(tensor, source, peel(source)[0])


def is_window(view: Tensor, root: Tensor) -> bool:
    """Whether `as_strided` on the core of `root` can give the core of `view`."""
    is_plain = views.is_plain(peel(view)[1]) and views.is_plain(peel(root)[1])
    return is_plain and views.elements_of(view) == views.elements_of(root)


def attach(view: Tensor, source: Tensor) -> None:
    """Tells autograd that `view`, which is no view yet, lies within the memory of `source`."""
    root = views.root_of(source)
    replay = partial(_replay, peel(view)[0], views.starts_inside_its_storage(root))
    if is_window(view, root):
        _C.make_view(view, source, replay, root)
    else:
        _C.make_view(view, source, replay if _layout(view) == _layout(source) else _refuse, None)


def shorten_replay(view: Tensor) -> None:
    """Lets autograd replay `view` in one step, if it can.

    For a subclass, torch gives each view a copy of all the view ops that led to it, so a long chain
    of views would take quadratic time.
    """
    root, (layers, core) = views.root_of(view), peel(view)
    if (
        type(core) is Tensor
        and is_window(view, root)
        and not (views.starts_inside_its_storage(root) or transforms.in_forward_mode())
    ):
        _C.replay_from_root(view, partial(_replay, layers, False))


def _layout(tensor: Tensor) -> Any:
    return tensor.size(), tensor.stride(), tensor.storage_offset(), views.elements_of(tensor)


def _linked(view: Tensor, source: Tensor, source_layers: Layers) -> Tensor:
    if not (source.requires_grad and torch.is_grad_enabled()):
        return view
    if not transforms.in_forward_mode():
        return _link(source, [view], source_layers)
    with transforms.no_forward_mode():  # A view takes its tangent from its base.
        return _link(source, [view], source_layers)


def _as_view(
    view: Tensor, layers: Layers, source: Tensor, source_layers: Layers, core: Tensor
) -> Tensor:
    view = _linked(view, source, source_layers)
    root = views.root_of(source)
    # Replaying straight from the root lets the view be an input of torch.compile, which cannot
    # replay a slice of a wrapper with dynamic shapes. That is ruled out inside a graph, where a
    # write cannot be traced through `as_strided`, and in forward mode, where the tangent may belong
    # to a view in between.
    skips = (
        root is not source
        and type(core) is Tensor
        and views.is_plain(peel(root)[1])
        and not transforms.in_forward_mode()
    )
    replay = partial(_replay, layers, views.starts_inside_its_storage(root))
    _C.make_view(view, source, replay, root if skips else None)
    return view


def _replay(layers: Layers, root_has_offset: bool, base: Tensor, window: list[int]) -> Tensor:
    # torch replays a view of a plain tensor by `as_strided` with the view's own offset. It does so
    # on a gradient that starts at 0, and so takes other elements if the root does not. Such a view
    # may follow a plain result of ours, and may have come before us if `base` is a view.
    may_be_misplaced = root_has_offset and (not layers or base is not views.root_of(base))
    if may_be_misplaced and views.is_replaying_for_a_write():
        raise RuntimeError(
            "autograd cannot follow this write across a wrapper's boundary, because the memory "
            "belongs to a detached slice of a larger tensor. Clone that slice before you wrap it."
        )
    if transforms.in_transform() and not transforms.is_transformed(base):
        with transforms.outside_transforms():
            return _replay(layers, root_has_offset, base, window)
    if window:
        *layout, start = window
        size, stride = layout[: len(layout) // 2], layout[len(layout) // 2 :]
        core = in_layers((), base)
        base = core.as_strided(size, stride, core.storage_offset() + start)
    return in_layers(layers, base)


def _refuse(base: Tensor, window: list[int]) -> Tensor:
    raise RuntimeError(
        "autograd cannot follow a write to this output of a compiled function, which views another "
        "dtype or subclass across a wrapper's boundary. Clone it, or take the view outside."
    )


class _Link(torch.autograd.Function):
    """Passes the gradient of `view` to `source`, in its layers. A list hides it from autograd."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, view: list[Tensor], layers: Layers) -> Tensor:
        ctx.layers = layers
        return view[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        own = peel(grad)[0]
        fits = len(own) == len(ctx.layers) and all(
            issubclass(has.cls, needs.cls)
            for (has, _), (needs, _) in zip(own, ctx.layers, strict=True)
        )
        return grad if fits or not is_dense(grad) else in_layers(ctx.layers, grad), None, None


_link = views.apply_of(_Link)
