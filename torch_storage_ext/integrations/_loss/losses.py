"""torch's loss functions on lazy logits. They are shortcuts, like those in ops.py."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_storage_ext._torch.deferral import name_in_torch
from torch_storage_ext.integrations._loss.chunks import summed_loss, wide
from torch_storage_ext.integrations._loss.ops import is_plain, pointwise, recipe_of, try_op
from torch_storage_ext.integrations._loss.recipe import Function


def _reduction(func: Function, settings: dict[str, Any]) -> str | None:
    """Takes it out of the settings, all of which `torch.nn.functional` passes by name."""
    legacy = settings.get("size_average"), settings.get("reduce")
    if func is not getattr(functional, name_in_torch(func)) or legacy != (None, None):
        return None
    return str(settings.pop("reduction"))


def _class_loss(func: Function, input: Any, target: Any, /, *_: Any, **settings: Any) -> Any:
    reduction, recipe = _reduction(func, settings), recipe_of(input)
    if recipe is None or reduction not in ("none", "sum", "mean"):
        return None
    (words,) = row_dims = (min(input.dim() - 1, 1),)
    has_labels, weight = not target.is_floating_point(), settings.pop("weight")
    if (
        recipe.row_dims != row_dims
        or target.shape != (recipe.tokens if has_labels else recipe.shape)
        or (weight is not None and (weight.requires_grad or not is_plain(weight)))
    ):
        return None
    weight = None if weight is None else weight.clone()  # Backward may read it.

    def score(logits: Tensor, targets: Tensor) -> Any:
        targets = targets.squeeze(-1) if has_labels else targets
        return func(logits, targets, weight, reduction="none", **settings)

    trial = try_op(score, input, target.unsqueeze(words) if has_labels else target)
    if trial is None or reduction == "none":
        return trial and trial.now()
    trial.tally.chunked_count += 1
    if has_labels:
        counts = target != settings["ignore_index"]
    else:
        counts = torch.ones(recipe.tokens, dtype=torch.bool, device=trial.recipe.device)
    total = summed_loss(trial.recipe, is_constant=~counts.any())
    if reduction == "mean":
        shares = counts
        if has_labels and weight is not None:
            shares = weight[(target * counts).long()] * counts
        total = total / shares.sum(dtype=total.dtype)
    return total.to(trial.recipe.dtype)


def _pointwise_loss(func: Function, input: Any, target: Any, /, *_: Any, **settings: Any) -> Any:
    reduction = _reduction(func, settings)
    divisors = {"sum": 1, "mean": math.prod(input.shape)}
    if func is functional.kl_div:
        divisors["batchmean"] = math.prod(input.shape[:1])
    has_tensors = any(isinstance(each, Tensor) for each in settings.values())
    if reduction not in ("none", *divisors) or input.shape != target.shape or has_tensors:
        return None
    losses = pointwise(func, input, target, reduction="none", **settings)
    if losses is None or reduction == "none":
        return losses
    return (losses.sum(dtype=wide(losses.dtype)) / divisors[reduction]).to(losses.dtype)


_POINTWISE = ["kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"]
SHORTCUTS = {
    **dict.fromkeys(["cross_entropy", "nll_loss"], _class_loss),
    **dict.fromkeys(_POINTWISE, _pointwise_loss),
}
