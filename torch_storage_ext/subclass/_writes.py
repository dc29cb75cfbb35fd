"""Writes to an encoded tensor: decode it, run the op, encode the result, and store that.

The new encoding is copied into the old inner tensors, so that every alias sees it. Nothing is
stored until all of an op's results have been encoded and checked.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import schemas, traceable, undeclared
from torch_storage_ext._torch.pytree import tree_map
from torch_storage_ext.identity import shares_memory
from torch_storage_ext.storage import storage_id
from torch_storage_ext.subclass._form import (
    Form,
    LazyView,
    Route,
    decoded,
    form_of,
    is_encoded,
    same_size,
)
from torch_storage_ext.subclass._sharing import has_values, why_unsafe_to_change

aten = torch.ops.aten
_OVERWRITING_OPS = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}


def write(
    form: Form, func: Any, written: undeclared.Written, read: Route, args: Any, kwargs: Any
) -> Any:
    targets = [tensor for tensor in written(args, kwargs) if is_encoded(tensor)]
    if not any(type(target) in form.kin for target in targets):
        return read(args, kwargs)
    for target in targets:
        if schemas.is_inplace_view(func) or not form_of(_whole(target)).can_encode:
            if func is aten.copy_.default and _holds_already(target, args[1]):
                return target  # DistributedDataParallel copies rank 0's values into every weight.
            raise _refusal(func, target, args)

    # The op writes to a draft, which is a decoded copy of a whole tensor. Targets that are views of
    # the same tensor must share one draft.
    drafts: dict[Hashable, tuple[Tensor, Tensor]] = {}
    stand_ins = {}
    for target in targets:
        whole = _whole(target)
        if (key := _identity(whole)) not in drafts:
            _check_apart(func, whole, [other for other, _ in drafts.values()])
            draft = torch.empty_strided(
                whole.size(), whole.stride(), dtype=whole.dtype, device=whole.device
            )
            if target is not whole or not _ignores_old_values(func, args):
                draft.copy_(decoded(whole))
            drafts[key] = whole, draft
        draft = drafts[key][1]
        stand_in = target.select_from(draft) if isinstance(target, LazyView) else draft[...]
        stand_ins[id(target)] = stand_in

    if func is aten.copy_.default and args[0] is args[1]:
        return args[0]
    out = read(*tree_map(lambda value: stand_ins.get(id(value), value), (args, kwargs)))
    if not all(same_size(stand_ins[id(target)], target) for target in targets):
        raise RuntimeError(f"{func} cannot resize an encoded tensor. Give out= the right size.")
    encodings = [(whole, encoded_like(whole, draft)) for whole, draft in drafts.values()]
    for whole, encoding in encodings:
        _check_storable(whole, encoding)
    for whole, encoding in encodings:
        _copy_inner(whole, encoding)
    return out


def copy_encoding(func: Any, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """`copy_` between two tensors that are encoded alike, which needs no `encode`."""
    if not is_encoded(target) or _difference(target, source):
        return NotImplemented
    _check_storable(target, source)
    _copy_inner(target, source, *args, **kwargs)
    return target


def encoded_like(wrapper: Any, values: Tensor) -> Any:
    """`wrapper.encode(values)`, after checking that it stands for a tensor like `values`."""
    encoding, name = wrapper.encode(values), type(wrapper).__name__
    if type(encoding) is not type(wrapper):
        raise TypeError(f"{name}.encode() must return a {name}, not {type(encoding).__name__}")
    if encoding.dtype != values.dtype or not same_size(encoding, values):
        raise RuntimeError(
            f"{name}.encode() returned size {list(encoding.size())} and {encoding.dtype} for "
            f"values of size {list(values.size())} and {values.dtype}. Nothing was written."
        )
    return encoding


def _ignores_old_values(func: Any, args: Any) -> bool:
    """Whether the op overwrites its first argument without reading it.

    The old values are then not decoded. They may be the garbage that `empty_like` left, on which
    a class's `decode` can fail.
    """
    return func.overloadpacket in _OVERWRITING_OPS and not any(x is args[0] for x in args[1:])


def _whole(target: Tensor) -> Any:
    return target.base if isinstance(target, LazyView) else target


def _identity(wrapper: Tensor) -> Hashable:
    """Equal for two encoded tensors that show the same elements in the same order."""
    tensors = (wrapper, *traceable.leaves(wrapper))
    # As text, because symbolic sizes cannot be hashed.
    return repr([(storage_id(t), t.size(), t.stride(), t.storage_offset()) for t in tensors])


def _check_apart(func: Any, whole: Tensor, others: list[Tensor]) -> None:
    if any(storage_id(whole) == storage_id(t) and shares_memory(whole, t) for t in others):
        raise NotImplementedError(
            f"{func} writes to two views of one {type(whole).__name__} that share inner tensors, "
            "so one write would undo the other. Write to them one at a time."
        )


def _holds_already(target: Tensor, source: Tensor) -> bool:
    """Whether `target.copy_(source)` would change no value."""
    if not (has_values(target) and has_values(source)):
        return False
    values = decoded(target)
    return torch.allclose(torch.empty_like(values).copy_(source), values, 0, 0, equal_nan=True)


def _refusal(func: Any, target: Tensor, args: Any) -> NotImplementedError:
    name = type(_whole(target)).__name__
    override = f"@{name}.implements(torch.ops.{func})"
    if schemas.is_inplace_view(func):
        return NotImplementedError(
            f"{func} writes to a {name}, and would change its layout or storage. Use the op that "
            f"returns a new tensor, or add an override: {override}"
        )
    if isinstance(target, LazyView):
        return NotImplementedError(
            f"{func} writes to a view of an encoded tensor, which is read-only until {name} "
            "defines encode()"
        )
    cause = ""
    if func is aten.copy_.default:
        cause = (
            f" The source has other values, and is encoded differently: {_difference(*args[:2])}."
        )
    return NotImplementedError(
        f"{func} writes to a {name}, which needs an encode() method or an override: {override}."
        + cause
    )


def _difference(target: Any, source: Any) -> str | None:
    """Why the inner tensors of `source` would mean something else in `target`, if they would."""
    if type(source) is not type(target):
        return f"it is a {type(source).__name__}"
    if not same_size(target, source):
        return f"its size is {list(source.size())}, not {list(target.size())}"
    form = form_of(target)
    for name, old in form.metadata(target).items():
        if not _equal(new := getattr(source, name), old):
            return f"its {name} is {new!r}, not {old!r}"
    for name in form.cls.inner_names:
        old, new = getattr(target, name), getattr(source, name)
        if old is None or new is None:
            fits = old is new
        else:
            fits = same_size(old, new) and _keeps_meaning(new.dtype, old.dtype, target.dtype)
        if not fits:
            return f"its {name} is {_describe(new)}, not {_describe(old)}"
    return None


def _keeps_meaning(source: torch.dtype, target: torch.dtype, declared: torch.dtype) -> bool:
    """Whether an inner tensor still means the same after a cast from `source` to `target`.

    Casts to float32, to float64 and to the float dtype that the wrapper declares only round. Any
    other dtype may be a format for codes, such as int8 or float8.
    """
    if source == target or (target == declared and target.is_floating_point):
        return True
    return source.is_floating_point and target in (torch.float32, torch.float64)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b.to(a.device))
    return a is b or bool(a == b)


def _describe(inner: Tensor | None) -> str:
    return "None" if inner is None else f"{inner.dtype} of size {list(inner.size())}"


def _check_storable(target: Any, encoding: Any) -> None:
    name = type(target).__name__
    if difference := _difference(target, encoding):
        raise RuntimeError(
            f"{name}.encode() must keep the metadata, and the sizes and dtypes of the inner "
            f"tensors, but {difference}. Nothing was written. Keep whatever depends on the values "
            "in an inner tensor."
        )
    if not (has_values(target) and has_values(encoding)):
        return
    for part, old in form_of(target).inner_tensors(target).items():
        cause = why_unsafe_to_change(target, old)
        if cause and not _equal(old, getattr(encoding, part)):
            raise NotImplementedError(
                f"this write to a view of a {name} would change its {part}, which {cause}. Nothing "
                "was written. Write to the whole tensor, or let the override that made the view "
                "return NotImplemented for such views."
            )


def _copy_inner(target: Any, source: Any, *args: Any, **kwargs: Any) -> None:
    for name, inner in form_of(target).inner_tensors(target).items():
        aten.copy_.default(inner, getattr(source, name), *args, **kwargs)
