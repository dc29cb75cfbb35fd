"""The loop that computes logits a chunk at a time, scores them and differentiates the scores.

Note [Gradients in the forward pass]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Computing each chunk again in backward would cost one more product with the head's weight than plain
training does. But a summed loss gets a single number as its gradient. So each chunk is
differentiated while its logits exist, and backward only multiplies the results by that number.

Two cases do run the chunks again in backward. A loss for each token gets a gradient for each token.
And float16 needs the loss scale before it rounds, or small gradients vanish and large ones overflow
whatever scale the `GradScaler` tries.

The loop works on detached tensors and calls no module. So it starts no collective, and ranks may
run different numbers of chunks. It never waits for the device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from torch_storage_ext._torch.deferral import backward_keeps_graph
from torch_storage_ext.integrations._loss import sizing
from torch_storage_ext.integrations._loss.recipe import Formula, Recipe

Tensors = Sequence[Tensor | None]  # In the order of `Recipe.tensors`.
Score = Callable[[Tensor, slice], Tensor]  # From some tokens' logits to a row for each of them.


def _wide(dtype: torch.dtype) -> torch.dtype:
    """What sums over chunks are kept in."""
    return torch.promote_types(dtype, torch.float32)


class _Layer:
    """One linear layer of a recipe, and the gradients that its chunks have added up to."""

    def __init__(self, tensors: Tensors, wanted: Sequence[bool], dtype: torch.dtype) -> None:
        hidden, weight, bias = tensors
        assert hidden is not None
        assert weight is not None
        self._hidden = hidden.detach().reshape(-1, hidden.shape[-1])
        self._weight = weight.detach().to(dtype)
        self._bias = None if bias is None else bias.detach().to(dtype)
        self.token_count = len(self._hidden)
        self.is_differentiated = any(wanted)
        self.gradients = [
            hidden.new_empty(hidden.shape) if wanted[0] else None,
            *(
                each.new_zeros(each.shape, dtype=_wide(each.dtype))
                if each is not None and is_wanted
                else None
                for each, is_wanted in zip((weight, bias), wanted[1:], strict=True)
            ),
        ]

    def forward(self, rows: slice) -> Tensor:
        output = functional.linear(self._input(rows), self._weight, self._bias)
        return output.requires_grad_(self.is_differentiated)

    def backward(self, rows: slice, gradient: Tensor) -> None:
        of_hidden, of_weight, of_bias = self.gradients
        if of_hidden is not None:
            of_hidden.view(self._hidden.shape)[rows] = gradient @ self._weight
        if of_weight is not None:
            _add_product(of_weight, gradient.T, self._input(rows))
        if of_bias is not None:
            of_bias += gradient.sum(0, dtype=of_bias.dtype)

    def _input(self, rows: slice) -> Tensor:
        return self._hidden[rows].to(self._weight.dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, out=total)
        return
    # The product needs a temporary, so take as many rows at once as make it the size of `left`.
    rows = max(left.numel() // right.shape[1], 1)
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += factor @ right


class _Loop:
    """One pass over all tokens. `wanted` says which of `tensors` need a gradient."""

    def __init__(self, formula: Formula, tensors: Tensors, wanted: Sequence[bool]) -> None:
        self._formula = formula
        self._layers = [
            _Layer(tensors[3 * i : 3 * i + 3], wanted[3 * i : 3 * i + 3], dtype)
            for i, dtype in enumerate(formula.linear_dtypes)
        ]
        start = 3 * len(self._layers)
        self._operands = [
            each.detach().requires_grad_(is_wanted)
            for each, is_wanted in zip(tensors[start:], wanted[start:], strict=True)
            if each is not None
        ]
        self._operand_gradients = [
            torch.zeros_like(each, dtype=_wide(each.dtype)) if each.requires_grad else None
            for each in self._operands
        ]
        assert tensors[0] is not None
        self._device = tensors[0].device

    def run(self, score: Score, chunk_tokens: int, seed: Tensor | None = None) -> list[Tensor]:
        """Returns each chunk's scores, or none if `seed` gives their gradient."""
        scores = []
        # A chunk's own graph lasts for a moment, so no budget or checkpoint is to see its saves.
        with (
            torch.autocast(self._device.type, enabled=False),
            saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            for start in range(0, self._layers[0].token_count, chunk_tokens):
                rows = slice(start, start + chunk_tokens)
                if seed is None:
                    scores.append(self._run_chunk(score, rows, None))
                else:
                    self._run_chunk(score, rows, seed[rows])
        return scores

    def gradients(self) -> list[Tensor | None]:
        of_layers = [each for layer in self._layers for each in layer.gradients]
        return of_layers + self._operand_gradients

    def _run_chunk(self, score: Score, rows: slice, seed: Tensor | None) -> Tensor:
        outputs = [layer.forward(rows) for layer in self._layers]
        with torch.enable_grad():
            scores = score(self._formula.finish(iter(outputs), iter(self._operands)), rows)
        if not scores.requires_grad:
            return scores
        leaves = [each for each in outputs + self._operands if each.requires_grad]
        seed = torch.ones_like(scores) if seed is None else seed
        found = iter(torch.autograd.grad(scores, leaves, seed))
        for layer in self._layers:
            if layer.is_differentiated:
                layer.backward(rows, next(found))
        for total in self._operand_gradients:
            if total is not None:
                total += next(found)
        return scores.detach()


def chunk_tokens_for(recipe: Recipe) -> int:
    width = max(each.hidden.tensor.shape[-1] for each in recipe.linears)
    *tokens, words = recipe.shape
    return sizing.chunk_tokens(tokens=math.prod(tokens), width=width, words=words)


def all_logits(recipe: Recipe) -> Tensor:
    """The values only. `logits_backward` gives their gradients."""
    tensors = recipe.tensors()
    with torch.no_grad():
        loop = _Loop(recipe.formula, tensors, [False] * len(tensors))
        (logits,) = loop.run(_unscored, chunk_tokens=1 << 62)
    return logits.reshape(recipe.shape).contiguous()


def logits_backward(
    recipe: Recipe, gradient: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    _refuse_second_derivatives()
    loop = _Loop(recipe.formula, recipe.tensors(), wanted)
    loop.run(_unscored, chunk_tokens_for(recipe), gradient.reshape(-1, recipe.shape[-1]))
    return loop.gradients()


def _unscored(logits: Tensor, rows: slice) -> Tensor:
    return logits


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A chunked loss has no second derivative, so backward cannot have create_graph=True."
        )


def token_losses(recipe: Recipe, score: Score, chunk_tokens: int) -> Tensor:
    """The score of each token."""
    losses = _TokenLosses.apply(recipe.formula, score, chunk_tokens, *recipe.tensors())
    return with_hooks(losses, recipe)


def summed_loss(recipe: Recipe, score: Score, chunk_tokens: int, is_constant: Tensor) -> Tensor:
    """The sum of the scores, in at least float32. `is_constant` is true if no token counts."""
    if not torch.is_grad_enabled() or torch.float16 in recipe.formula.dtypes:
        return _total(token_losses(recipe, score, chunk_tokens))
    total = _SummedLoss.apply(recipe.formula, score, chunk_tokens, is_constant, *recipe.tensors())
    return with_hooks(total, recipe)


def with_hooks(result: Tensor, recipe: Recipe) -> Tensor:
    if result.requires_grad:
        for hook in recipe.hooks:
            result.register_hook(hook)
    return result


def _total(losses: Tensor) -> Tensor:
    return losses.sum(dtype=_wide(losses.dtype))


class _TokenLosses(torch.autograd.Function):
    """Runs the chunks again in backward."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, score: Score, chunk_tokens: int, *tensors: Any) -> Any:
        ctx.formula, ctx.score, ctx.chunk_tokens = formula, score, chunk_tokens
        ctx.save_for_backward(*tensors)
        return torch.cat(_Loop(formula, tensors, [False] * len(tensors)).run(score, chunk_tokens))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _refuse_second_derivatives()
        loop = _Loop(ctx.formula, ctx.saved_tensors, ctx.needs_input_grad[3:])
        loop.run(ctx.score, ctx.chunk_tokens, gradient)
        return None, None, None, *loop.gradients()


class _SummedLoss(torch.autograd.Function):
    """See Note [Gradients in the forward pass]."""

    @staticmethod
    def forward(
        ctx: Any,
        formula: Formula,
        score: Score,
        chunk_tokens: int,
        is_constant: Tensor,
        *tensors: Any,
    ) -> Any:
        loop = _Loop(formula, tensors, ctx.needs_input_grad[4:])
        losses = torch.cat(loop.run(score, chunk_tokens))
        # Not saved tensors: backward begins with these, and scales them in place.
        ctx.gradients, ctx.is_constant = loop.gradients(), is_constant
        return _total(losses)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _refuse_second_derivatives()
        gradients = ctx.gradients
        if gradients is None:
            raise RuntimeError(
                "Trying to backward through a chunked loss a second time. Pass retain_graph=True "
                "to the first backward pass."
            )
        multiply: Callable[[Tensor, Tensor], Tensor] = Tensor.mul
        if not backward_keeps_graph():
            multiply, ctx.gradients = Tensor.mul_, None
        # A mean of no tokens has an infinite gradient, and torch's loss still passes on zeros.
        scale = gradient.masked_fill(ctx.is_constant, 0)
        # With no dimensions, the scale would be rounded to bfloat16 before the multiplication.
        scaled = [
            None if each is None else multiply(each, scale.view([1] * each.dim()))
            for each in gradients
        ]
        return None, None, None, None, *scaled
