"""The ops that pick and arrange tokens and words. They are shortcuts, like those in ops.py.

Where plain torch returns a view, so do they. Layouts and errors come from a trial on a meta tensor.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch.deferral import name_in_torch, share_storage
from torch_storage_ext.integrations._loss.logits import LazyLogits
from torch_storage_ext.integrations._loss.ops import in_place, is_plain, recipe_of, try_op
from torch_storage_ext.integrations._loss.recipe import Function, Op, Recipe

_ALL = slice(None)
_RESHAPES = ["view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"]
_PERMUTATIONS = ["transpose", "permute", "movedim", "moveaxis", "swapaxes", "t", "T", "mT"]


def _laid_out(logits: LazyLogits, recipe: Recipe, before: Tensor, after: Tensor) -> Tensor:
    if after is before:
        return logits
    if share_storage(before, after):
        return logits.view_of(recipe, after)
    return LazyLogits.of(recipe, logits.tally, after)


def _contiguous(func: Function, logits: Any, /, **kwargs: Any) -> Tensor | None:
    if (recipe := recipe_of(logits)) is None:
        return None
    before = logits.meta_layout()
    return _laid_out(logits, replace(recipe), before, func(before, **kwargs))


def _reshape(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    if (recipe := recipe_of(logits)) is None or not recipe.has_words_last:
        return None
    before = logits.meta_layout()
    after = func(before, *args, **kwargs)
    if after.shape[-1:] != before.shape[-1:] or after.dtype != before.dtype:
        return None
    recipe = recipe.select(lambda rows: rows.reshape(*after.shape[:-1], rows.shape[-1]))
    return _laid_out(logits, recipe, before, after)


def _permute(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    if (recipe := recipe_of(logits)) is None:
        return None
    rank = logits.dim()
    numbered = torch.empty_strided([2] * rank, [*range(rank)], device="meta")
    order = func(numbered, *args, **kwargs).stride()
    token_dims = [dim for dim in range(rank) if dim not in recipe.row_dims]
    token_order = [token_dims.index(dim) for dim in order if dim in token_dims]
    before = logits.meta_layout()
    after = before.permute(order)
    recipe = replace(
        recipe.select(lambda rows: rows.permute(*token_order, -1)),
        shape=tuple(after.shape),
        row_dims=tuple(order.index(dim) for dim in recipe.row_dims),
    )
    return logits.view_of(recipe, after)  # type: ignore[no-any-return]


def _split_index(index: Any, shape: tuple[int, ...]) -> tuple[list[Any], Any] | None:
    """The parts of an index that pick tokens, and the one that picks words."""
    parts, dims = [], []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(index, tuple) and isinstance(part, list | range):
            part = torch.tensor(part)
        if not isinstance(part, Tensor):
            if type(part) not in (int, slice, type(None), type(...)):
                return None
            dims.append(int(part is not None and part is not ...))
        elif not is_plain(part) or part.dtype not in (torch.bool, torch.int32, torch.int64):
            return None
        else:
            dims.append(part.dim() if part.dtype == torch.bool else 1)
            part = part if part.dim() else part.item()
        parts.append(part)
    gaps = [place for place, each in enumerate(parts) if each is ...] or [len(parts)]
    missing = len(shape) - sum(dims)
    if len(gaps) > 1 or missing < 0 or any(type(each) is bool for each in parts):
        return None
    parts[gaps[0] : gaps[0] + 1], dims[gaps[0] : gaps[0] + 1] = [_ALL] * missing, [1] * missing
    if dims[-1] != 1:
        return None
    if isinstance(words := parts[-1], slice):  # Its bounds may be tensors, which can change.
        words = slice(*words.indices(shape[-1]))
    return parts[:-1], words


def _pick(recipe: Recipe, parts: list[Any]) -> Recipe:
    def pick(rows: Tensor) -> Tensor:  # Under `device_map`, they may be on another device.
        return rows[(*(e.to(rows.device) if isinstance(e, Tensor) else e for e in parts), _ALL)]

    return recipe.select(pick)


def _index(func: Function, logits: Any, index: Any) -> Any:
    recipe = recipe_of(logits)
    if not (recipe and recipe.has_words_last and (split := _split_index(index, recipe.shape))):
        return None
    tokens, words = split
    is_view = not any(isinstance(each, Tensor) for each in tokens)
    if isinstance(words, Tensor):
        return _pick_words(logits, tokens, words)
    before = logits.meta_layout()
    row = before[..., words].shape[before.dim() - 1 :]
    recipe = _pick(recipe, tokens)
    if row != recipe.row:
        node = Op(
            lambda rows: rows[:, words].reshape(len(rows), row.numel()),
            (recipe.node,),
            recipe.dtype,
        )
        row_dims = recipe.row_dims[: len(row)]
        recipe = replace(recipe, node=node, shape=(*recipe.tokens, *row), row_dims=row_dims)
    if is_view:
        return logits.view_of(recipe, before[(*tokens, words)])
    return LazyLogits.of(recipe, logits.tally)


def _pick_words(logits: Tensor, tokens: list[Any], words: Tensor) -> Any:
    words = words.nonzero()[:, 0] if words.shape == logits.shape[-1:] and _is_mask(words) else words
    if _is_mask(words):
        return None
    if not any(isinstance(each, Tensor) for each in tokens):  # The same words of every token.
        chosen = words.flatten().clone()
        trial = try_op(lambda rows: rows[:, chosen], logits[(*tokens, _ALL)])
        return trial and trial.now().unflatten(-1, words.shape)
    if not all(isinstance(each, Tensor) and not _is_mask(each) for each in tokens):
        return None
    *tokens, words = torch.broadcast_tensors(*tokens, words)  # A word for each token.
    words = torch.where(words < 0, words + logits.shape[-1], words).to(logits.device, torch.int64)
    return logits[(*tokens, _ALL)].gather(-1, words.unsqueeze(-1)).squeeze(-1)


def _is_mask(index: Tensor) -> bool:
    return index.dtype == torch.bool


def _set_words(func: Function, logits: Any, index: Any, value: Any) -> Tensor | None:
    """`logits[..., words] = number`, with which models rule words out."""
    recipe = recipe_of(logits)
    if not (recipe and recipe.has_words_last and (split := _split_index(index, recipe.shape))):
        return None
    tokens, words = split
    if type(value) not in (int, float) or not all(type(e) is slice and e == _ALL for e in tokens):
        return None
    is_set = torch.zeros(recipe.row, dtype=torch.bool, device=recipe.device)
    is_set[words] = True
    return in_place(Tensor.masked_fill_, logits, is_set, value)


def _pieces(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`unbind`, `split` and `chunk`."""
    if (recipe := recipe_of(logits)) is None or not recipe.has_words_last:
        return None
    unbinds = name_in_torch(func) == "unbind"
    layouts = func(logits.meta_layout(), *args, **kwargs)
    dim = next(iter(args[0 if unbinds else 1 :]), kwargs.get("dim", kwargs.get("axis", 0)))
    skipped = (_ALL,) * (dim % logits.dim())
    if unbinds:
        return tuple(logits[(*skipped, place)] for place in range(len(layouts)))
    ends = [0, *itertools.accumulate(each.shape[dim] for each in layouts)]
    return tuple(logits[(*skipped, slice(*pair))] for pair in itertools.pairwise(ends))


def _one_piece(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """`select`, `narrow` and `index_select`."""
    recipe = recipe_of(logits)
    if recipe is None or not recipe.has_words_last or kwargs or type(args[0]) is not int:
        return None
    dim, part, *length = args
    if name_in_torch(func) != "index_select":
        func(logits.meta_layout(), *args)
    elif not is_plain(part) or part.dim() != 1 or _is_mask(part):
        return None
    if length:
        start = part + logits.shape[dim] if part < 0 else part
        part = slice(start, start + length[0])
    return logits[(*(_ALL,) * range(logits.dim())[dim], part)]  # type: ignore[no-any-return]


def _broadcast(func: Function, /, *tensors: Any) -> Any:
    """As `torch.distributions` does to the values that it scores."""
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return tuple(each if each.shape == shape else each.expand(shape) for each in tensors)


SHORTCUTS: dict[str, Function] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_PERMUTATIONS, _permute),
    **dict.fromkeys(["unbind", "split", "chunk"], _pieces),
    **dict.fromkeys(["select", "narrow", "index_select"], _one_piece),
    "contiguous": _contiguous,
    "broadcast_tensors": _broadcast,
    "__getitem__": _index,
    "__setitem__": _set_words,
}
