"""The ops that add to a recipe in place of computing the logits, and the loss that ends it.

Each takes the function that was called and its arguments. It returns None for a call that it does
not understand, which then runs on the full logits. Dtypes, shapes and errors come from a trial of
the function itself, on tensors without elements or without data.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_storage_ext._torch.deferral import share_storage
from torch_storage_ext.integrations._loss.chunks import chunk_tokens_for, summed_loss, token_losses
from torch_storage_ext.integrations._loss.logits import LazyLogits
from torch_storage_ext.integrations._loss.recipe import Recipe

Function = Callable[..., Any]

# Autocast leaves all of these alone.
_POINTWISE = ["add", "sub", "mul", "div", "true_divide", "neg", "tanh", "sigmoid", "clamp", "clip"]
_OPERATORS = ["__add__", "__sub__", "__mul__", "__truediv__", "__radd__", "__rsub__", "__rmul__"]
_IN_PLACE = [f"{name}_" for name in _POINTWISE] + ["__iadd__", "__isub__", "__imul__", "__idiv__"]
_CASTS = ["to", "type_as", "float", "double", "half", "bfloat16"]
# A recipe is a tree, so a loop that feeds logits back into themselves would make it explode.
_MOST_INTERMEDIATES = 64


def is_plain(tensor: object) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def _no_tokens(logits: Tensor) -> Tensor:
    return torch.empty(0, logits.shape[-1], dtype=logits.dtype, device=logits.device)


def _recipe_of(logits: object) -> Recipe | None:
    return logits.recipe if isinstance(logits, LazyLogits) else None


def _extended(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe | None:
    """The recipe for a pointwise op, if its other tensors are the same for every token."""
    if any(isinstance(each, Tensor) for each in kwargs.values()):
        return None
    logits = next((each for each in args if isinstance(each, LazyLogits)), None)
    if logits is None:
        return None
    parts, trial = list(args), list(args)
    for index, each in enumerate(args):
        if isinstance(each, LazyLogits):
            if each.shape != logits.shape or (recipe := each.recipe) is None:
                return None
            parts[index], trial[index] = recipe, _no_tokens(each)
        elif isinstance(each, Tensor):
            is_one_row = each.dim() <= logits.dim() and each.shape[:-1].numel() == 1
            fits_row = each.numel() in (1, logits.shape[-1]) and each.layout == torch.strided
            if not (is_plain(each) and is_one_row and fits_row):
                return None
            trial[index] = each.detach().flatten() if each.dim() else each.detach()
    dtype = func(*trial, **kwargs).dtype
    recipe = Recipe.of_op(func, parts, kwargs, dtype)
    is_small = len(recipe.formula.dtypes) <= _MOST_INTERMEDIATES
    return recipe if dtype.is_floating_point and is_small else None


def _pointwise(func: Function, /, *args: Any, **kwargs: Any) -> Tensor | None:
    if (recipe := _extended(func, args, kwargs)) is None:
        return None
    return LazyLogits.of(recipe, next(each for each in args if isinstance(each, LazyLogits)).tally)


def _in_place(func: Function, /, *args: Any, **kwargs: Any) -> Tensor | None:
    def on_a_copy(first: Tensor, *rest: Any, **kwargs: Any) -> Any:
        return func(first.clone(), *rest, **kwargs)

    if not args or not isinstance(args[0], LazyLogits):
        return None
    if args[0].requires_grad and not torch.is_grad_enabled():
        return None  # The values change and the gradient does not, which no recipe can say.
    recipe = _extended(on_a_copy, args, kwargs)
    return None if recipe is None else args[0].overwrite(recipe)


def _cast(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    if _recipe_of(logits) is None:
        return None
    before = _no_tokens(logits)
    args = tuple(_no_tokens(each) if isinstance(each, LazyLogits) else each for each in args)
    after = func(before, *args, **kwargs)
    if after is before:
        return logits  # type: ignore[no-any-return]
    if after.device != before.device or not after.is_floating_point():
        return None
    return _pointwise(Tensor.to, logits, after.dtype)


def _rearranged(logits: LazyLogits, before: Tensor, after: Tensor, pick: Function) -> Tensor | None:
    """Other tokens' logits. They are a view if the layout `after` is a view of `before`."""
    if (recipe := logits.recipe) is None or after.numel() == 0:
        return None
    if share_storage(before, after):
        return logits.view_of(recipe.select(pick), after)
    return LazyLogits.of(recipe.select(pick), logits.tally)


def _reshape(func: Function, /, *args: Any, **kwargs: Any) -> Tensor | None:
    if not args or _recipe_of(logits := args[0]) is None:
        return None
    before = logits.meta_layout()
    after = func(before, *args[1:], **kwargs)
    if after is before:
        return logits  # type: ignore[no-any-return]
    if after.shape[-1:] != before.shape[-1:] or after.dtype != before.dtype:
        return None
    return _rearranged(logits, before, after, lambda hidden: hidden.reshape(*after.shape[:-1], -1))


def _index(func: Function, logits: Any, index: Any) -> Tensor | None:
    parts = index if isinstance(index, tuple) else (index,)
    is_known = [type(each) in (int, slice, type(...), Tensor) for each in parts]
    if (recipe := _recipe_of(logits)) is None or not parts or not all(is_known):
        return None
    tensors = [each for each in parts if isinstance(each, Tensor)]
    masks = [each for each in tensors if each.dtype in (torch.bool, torch.uint8)]
    dimensions = len(parts) + sum(mask.dim() - 1 for mask in masks)
    reaches_words = dimensions >= logits.dim() or any(each is ... for each in parts)
    if reaches_words and parts[-1] is not ...:
        words = range(logits.shape[-1])
        if not isinstance(parts[-1], slice) or words[parts[-1]] != words:
            return None
        parts = (*parts[:-1], slice(None))
    if tensors:
        return LazyLogits.of(recipe.select(lambda hidden: hidden[parts]), logits.tally)
    before = logits.meta_layout()
    return _rearranged(logits, before, before[index], lambda hidden: hidden[parts])


def _cross_entropy(
    func: Function,
    input: Any,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    recipe = _recipe_of(input)
    if (
        func is not functional.cross_entropy
        or recipe is None
        or not (is_plain(target) and input.dim() == 2 and target.shape == input.shape[:1])
        or (weight is not None and (weight.requires_grad or not is_plain(weight)))
        or (size_average, reduce) != (None, None)
        or reduction not in ("none", "sum", "mean")
    ):
        return None
    settings = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    dtype = func(_no_tokens(input), target[:0], weight, reduction="none", **settings).dtype
    # Backward may read these, and autograd will not check them for writes.
    target = target.clone()
    weight = None if weight is None else weight.to(dtype, copy=True)

    def score(logits: Tensor, rows: slice) -> Any:
        return func(logits, target[rows], weight, reduction="none", **settings)

    if dtype != input.dtype:  # Autocast would have cast them.
        recipe = Recipe.of_op(Tensor.to, (recipe, dtype), {}, dtype)
    chunk_tokens = input.tally.chunk_tokens or chunk_tokens_for(recipe)
    input.tally.chunked_count += 1
    if reduction == "none":
        return token_losses(recipe, score, chunk_tokens)
    counts = target != ignore_index
    total = summed_loss(recipe, score, chunk_tokens, is_constant=~counts.any())
    if reduction == "mean":
        shares = counts if weight is None else weight[(target * counts).long()] * counts
        total = total / shares.sum(dtype=total.dtype)
    return total.to(dtype)


LazyLogits.shortcuts.update(
    dict.fromkeys([*_POINTWISE, *_OPERATORS, "clone"], _pointwise),
    **dict.fromkeys(_IN_PLACE, _in_place),
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(["view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"], _reshape),
    __getitem__=_index,
    cross_entropy=_cross_entropy,
)
