"""The ops that work on each token's logits.

One whose result is as large as the logits adds to their recipe. One that leaves a few values for
each token runs at once, in chunks, and returns a plain tensor.

Each shortcut takes the function that was called and its arguments. It returns None for a call that
it does not understand, which then runs on the full logits. Dtypes, devices and errors come from a
trial of the function itself, on no tokens.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_storage_ext._torch.deferral import name_in_torch
from torch_storage_ext.integrations._loss.chunks import token_values, wide
from torch_storage_ext.integrations._loss.logits import LazyLogits, Tally
from torch_storage_ext.integrations._loss.recipe import Function, Leaf, Node, Op, Recipe, in_order

_POINTWISE = """
    abs add addcdiv addcmul clamp clamp_max clamp_min clip cos div divide entr eq erf exp exp2 expm1
    ge gelu gt hardtanh isfinite isinf isnan le leaky_relu lerp log log10 log1p log2 log_sigmoid
    logaddexp logical_and logical_not logical_or lt masked_fill maximum minimum mul multiply
    nan_to_num ne neg negative pow reciprocal relu rsqrt sigmoid sign silu sin softplus sqrt square
    sub subtract tanh true_divide where xlogy
""".split()  # noqa: SIM905
_OPERATORS = """
    add and eq ge gt invert le lt mul ne or pow radd rdiv rmul rpow rsub rtruediv sub truediv
""".split()  # noqa: SIM905
_IN_PLACE = [f"{name}_" for name in _POINTWISE] + ["__iadd__", "__isub__", "__imul__", "__idiv__"]
_CASTS = ["to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "xpu"]
# Ops along one dimension. The result of the first kind has the shape of the input.
_SCANS = ["softmax", "log_softmax", "cumsum", "logcumsumexp"]
_REDUCTIONS = """
    all amax amin any argmax argmin count_nonzero gather kthvalue logsumexp max mean min norm std
    sum take_along_dim topk var vector_norm
""".split()  # noqa: SIM905
_THIRD_IS_DIM = {"kthvalue", "norm", "take_along_dim", "topk", "vector_norm"}  # Or else the second.
# A reduction over more than the words is this one over the words, and then itself over the results.
_FIRST_STAGES = {name: name for name in ["sum", "mean", "logsumexp", "any", "all"]}
# These share the gradient evenly among ties, which two stages would not.
_EXTREMES = {"amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}
# A loop that feeds logits back into themselves would otherwise make a recipe without end.
_MOST_NODES = 128


class Trial(NamedTuple):
    """An op on lazy logits.

    Attributes:
        recipe: It ends with the op, and still has the shape of the logits.
        result: What the op returns for no tokens.
    """

    recipe: Recipe
    result: Any
    tally: Tally

    def now(self) -> Any:
        """Runs it in chunks."""
        self.tally.chunked_count += 1
        parts = [self.recipe.from_rows(e, tuple(e.shape[1:])) for e in token_values(self.recipe)]
        return parts[0] if isinstance(self.result, Tensor) else type(self.result)(parts)


def is_plain(tensor: object) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided  # type: ignore[attr-defined]


def recipe_of(logits: object) -> Recipe | None:
    return logits.recipe if isinstance(logits, LazyLogits) else None


def try_op(func: Function, /, *args: Any, **kwargs: Any) -> Trial | None:
    """`func` gets a chunk's rows in place of each tensor. A plain one broadcasts over tokens."""
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    tensors = {key: each for key, each in given.items() if isinstance(each, Tensor)}
    lazy = {key: each for key, each in tensors.items() if isinstance(each, LazyLogits)}
    recipes = {key: recipe for key, each in lazy.items() if (recipe := each.recipe)}
    if not lazy or len(recipes) < len(lazy):
        return None
    first = next(iter(recipes.values()))
    if any((e.tokens, e.row_dims) != (first.tokens, first.row_dims) for e in recipes.values()):
        return None
    inputs: list[tuple[Node, Tensor]] = []
    for key, tensor in tensors.items():
        if key in recipes:
            inputs.append((recipes[key].node, recipes[key].no_rows()))
        elif operand := _operand(tensor, first):
            inputs.append(operand)
        else:
            return None
    nodes, samples = zip(*inputs, strict=True)
    if len(in_order(nodes)) >= _MOST_NODES:
        return None
    function = _on_rows(func, {**given, **dict.fromkeys(tensors)}, list(tensors), first.device.type)
    result = function(*samples)
    lead = result if isinstance(result, Tensor) else result[0]
    recipe = replace(
        first,
        node=Op(function, nodes, lead.dtype),
        dtype=lead.dtype,
        device=lead.device,
        chunk_tokens=min(each.chunk_tokens for each in recipes.values()),
        hooks=list(dict.fromkeys(hook for each in recipes.values() for hook in each.hooks)),
    )
    return Trial(recipe, result, next(iter(lazy.values())).tally)


def _operand(tensor: Tensor, recipe: Recipe) -> tuple[Leaf, Tensor] | None:
    """A copy of a plain tensor, and its part in a trial. The op's result would be no smaller."""
    missing = len(recipe.shape) - tensor.dim()
    if not is_plain(tensor) or missing < 0:
        return None
    if tensor.dim() == 0:
        return Leaf(tensor.clone()), tensor.detach()
    if len(recipe.row_dims) > 1:
        return None
    rows = recipe.rows_last(tensor[(None,) * missing])
    rows = rows if recipe.row_dims else rows.unsqueeze(-1)
    *tokens, width = rows.shape
    if any(size not in (1, wanted) for size, wanted in zip(tokens, recipe.tokens, strict=True)):
        return None
    rows = rows.clone()
    if tuple(tokens) != recipe.tokens and all(size == 1 for size in tokens):
        return Leaf(rows.reshape(1, width)), rows.detach().reshape(1, width)
    return Leaf(rows.expand(*recipe.tokens, width), is_per_token=True), rows.new_empty(0, width)


def _on_rows(func: Function, given: dict[Any, Any], keys: list[Any], device_type: str) -> Function:
    """A function of the arguments that `keys` names, which runs under today's autocast."""
    dtype, enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

    def function(*rows: Tensor) -> Any:
        named = {**given, **dict(zip(keys, rows, strict=True))}
        args = [named.pop(key) for key in given if isinstance(key, int)]
        with torch.autocast(device_type, dtype, enabled, cache_enabled=False):
            return func(*args, **named)

    return function


def _same_shape(trial: Trial | None) -> Recipe | None:
    if trial is None or not isinstance(trial.result, Tensor) or trial.result.is_complex():
        return None
    if trial.result.shape != trial.recipe.no_rows().shape:
        return None
    return trial.recipe if trial.result.is_floating_point() else trial.recipe.detached()


def pointwise(func: Function, /, *args: Any, **kwargs: Any) -> Tensor | None:
    if kwargs.get("inplace") or "memory_format" in kwargs:
        return None
    if len(args) + len(kwargs) == 1 and name_in_torch(func) == "where":  # That is `nonzero`.
        return None
    if (recipe := _same_shape(try_op(func, *args, **kwargs))) is None:
        return None
    first = next(each for each in (*args, *kwargs.values()) if isinstance(each, LazyLogits))
    return LazyLogits.of(recipe, first.tally, first.meta_layout())


def in_place(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    def on_a_copy(first: Tensor, *rest: Any, **kwargs: Any) -> Any:
        return func(first.clone(), *rest, **kwargs)

    if not isinstance(logits, LazyLogits):
        return None
    if logits.requires_grad and not torch.is_grad_enabled():
        return None  # The values change and the gradient does not, which no recipe can say.
    recipe = _same_shape(try_op(on_a_copy, logits, *args, **kwargs))
    return None if recipe is None else logits.overwrite(recipe)


def _cast(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Any:
    def stand_in(each: object) -> object:
        if isinstance(each, LazyLogits):
            return torch.empty(0, 0, dtype=each.dtype, device=each.device)
        return each

    if not isinstance(logits, LazyLogits):  # Only the dtype and the device of the logits matter.
        is_like = any(isinstance(each, LazyLogits) for each in args)
        return func(logits, *map(stand_in, args), **kwargs) if is_like else None
    if "memory_format" in kwargs:
        return None
    before = stand_in(logits)
    after = func(before, *map(stand_in, args), **kwargs)
    if after is before:
        return logits
    if not isinstance(after, Tensor) or after.is_meta:
        return None
    # Under `device_map`, a model moves its own logits. Others do so to free the card.
    if after.is_cpu and not logits.is_cpu and not logits.tally.running_models:
        return None
    return pointwise(Tensor.to, logits, after.device, after.dtype)


def _along(func: Function, logits: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An op that takes a dimension."""
    name = name_in_torch(func)
    if name in ("max", "min") and args and isinstance(args[0], Tensor):
        return pointwise(func, logits, *args, **kwargs)
    if (recipe := recipe_of(logits)) is None:
        return None
    place = int(name in _THIRD_IS_DIM)
    named = {"dim" if key == "axis" else key: each for key, each in kwargs.items()}
    given = args[place] if len(args) > place else named.get("dim")
    given = -1 if given is None and name in ("topk", "kthvalue") else given
    rank = len(recipe.shape)
    dims: list[Any] = list(given) if isinstance(given, tuple | list) else [given]
    dims = list(range(rank)) if given is None else dims
    if not dims or not all(type(each) is int and -rank <= each < rank for each in dims):
        return None
    dims = [each % rank for each in dims]

    def along(dim: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if len(args) > place:
            return (*args[:place], dim, *args[place + 1 :]), named
        return args, {**named, "dim": dim}

    if given is not None and tuple(dims) == recipe.row_dims and len(dims) == 1:
        return _along_words(func, logits, *along(-1))
    if given is not None and len(recipe.row_dims) == 2 and dims == [recipe.row_dims[0]]:
        return _across_stack(func, logits, *along(1))
    if set(dims) >= set(recipe.row_dims):
        return _in_two_stages(func, logits, args, kwargs)
    return None


def _along_words(func: Function, logits: LazyLogits, args: Any, kwargs: Any) -> Any:
    name = name_in_torch(func)
    if name in _SCANS:
        recipe = _same_shape(try_op(func, logits, *args, **kwargs))
        return recipe and LazyLogits.of(recipe, logits.tally)
    recipe = recipe_of(logits)
    for index in (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)):
        if recipe is None or not is_plain(index) or index.dim() != logits.dim():
            return None
        if recipe.rows_last(index).shape[:-1] != recipe.tokens:
            return None  # `gather` would take only the first tokens.
    trial = try_op(func, logits, *args, **kwargs)
    return trial and trial.now()


def _in_two_stages(func: Function, logits: LazyLogits, args: Any, kwargs: Any) -> Any:
    name = name_in_torch(func)
    has_gradient = logits.requires_grad and torch.is_grad_enabled()
    stage = _FIRST_STAGES.get(name) or (None if has_gradient else _EXTREMES.get(name))
    if stage is None or (name in ("max", "min") and (args or kwargs)):
        return None
    first = getattr(torch, stage)
    if stage in ("sum", "mean") and logits.is_floating_point():
        first = functools.partial(first, dtype=wide(kwargs.get("dtype") or logits.dtype))
    if (trial := try_op(first, logits, -1)) is None:
        return None
    rows = trial.now()
    for dim in sorted(trial.recipe.row_dims):
        rows = rows.unsqueeze(dim)
    one = torch.zeros([1] * logits.dim(), dtype=logits.dtype, device=logits.device)
    return func(rows, *args, **kwargs).to(func(one, *args, **kwargs).dtype)


def _stack(func: Function, parts: Any, dim: int = 0, out: None = None) -> Tensor | None:
    """Each token's row then holds its logits from all the parts."""
    if not all(isinstance(each, LazyLogits) and each.shape == parts[0].shape for each in parts):
        return None
    trial = try_op(lambda *rows: torch.cat(rows, -1), *parts)
    rank = parts[0].dim() + 1
    if trial is None or len(trial.recipe.row_dims) != 1 or not -rank <= dim < rank:
        return None
    dim, shape, (words,) = dim % rank, trial.recipe.shape, trial.recipe.row_dims
    shape, row_dims = (*shape[:dim], len(parts), *shape[dim:]), (dim, words + (words >= dim))
    return LazyLogits.of(replace(trial.recipe, shape=shape, row_dims=row_dims), trial.tally)


def _across_stack(func: Function, logits: LazyLogits, args: Any, kwargs: Any) -> Tensor | None:
    stacked = recipe_of(logits)
    if stacked is None or any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return None
    row, (dim, words) = stacked.row, stacked.row_dims
    trial = try_op(lambda rows: func(rows.unflatten(1, row), *args, **kwargs), logits)
    if trial is None:
        return None
    shape = stacked.shape[:dim] + stacked.shape[dim + 1 :]
    recipe = replace(trial.recipe, shape=shape, row_dims=(words - (words > dim),))
    checked = _same_shape(trial._replace(recipe=recipe))
    return None if checked is None else LazyLogits.of(checked, logits.tally)


SHORTCUTS: dict[str, Function] = {
    **dict.fromkeys([*_POINTWISE, *(f"__{name}__" for name in _OPERATORS), "clone"], pointwise),
    **dict.fromkeys(_IN_PLACE, in_place),
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(_SCANS + _REDUCTIONS, _along),
}
SHORTCUTS["stack"] = _stack
