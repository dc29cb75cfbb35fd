"""The loop that runs a recipe a chunk at a time, and differentiates it.

Note [Gradients in the forward pass]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Computing each chunk again in backward would cost one more product with the head's weight than plain
training does. But a summed loss gets a single number as its gradient. So each chunk is
differentiated while its logits exist, and backward only multiplies the results by that number.

Two cases do run the chunks again in backward. A value for each token gets a gradient for each
token. And float16 needs the loss scale before it rounds, or small gradients vanish and large ones
overflow whatever scale the `GradScaler` tries.

The loop works on detached tensors and calls no module. So it starts no collective, and ranks may
run different numbers of chunks. It never waits for the device.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from torch_storage_ext._torch.deferral import backward_keeps_graph
from torch_storage_ext.integrations._loss.recipe import Program, Recipe, Step
from torch_storage_ext.integrations._loss.weight import check_weight

Seeds = Sequence[Tensor | None]  # The gradient of each result, with a row for each token.


def wide(dtype: torch.dtype) -> torch.dtype:
    """What sums over chunks are kept in."""
    return torch.promote_types(dtype, torch.float32)


class _Tap(torch.autograd.Function):
    """Begins a chunk's graph with `produce()`, and hands its gradient to `consume`.

    A leaf of autograd's would stay in memory until the chunk has ended.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, produce: Any, consume: Any) -> Any:
        ctx.consume = consume
        return produce()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.consume(gradient)
        return None, None, None


class _Loop:
    """One pass over all tokens. `wanted` says which of `tensors` need a gradient."""

    def __init__(
        self, program: Program, tensors: Sequence[Tensor], wanted: Sequence[bool] | None = None
    ) -> None:
        self._program = program
        self._wanted = wanted or [False] * len(tensors)
        self._shapes = [each.shape for each in tensors]
        self._leaves = [
            each.detach().reshape(program.token_count, each.shape[-1]) if rows else each.detach()
            for each, rows in zip(tensors, program.is_per_token, strict=True)
        ]
        self._casts: dict[tuple[int, torch.dtype], Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        self._anchor = torch.empty(0, requires_grad=any(self._wanted))
        self._last_uses = {place: step for step in program.steps for place in step.inputs}

    def run(self, seeds: Seeds | None = None) -> list[Tensor]:
        """Returns the results for all tokens, or nothing if `seeds` gives their gradients."""
        results: list[Tensor] = []
        count, size = self._program.token_count, self._program.chunk_tokens
        with ExitStack() as stack:
            for device_type in {each.device.type for each in self._leaves}:
                stack.enter_context(torch.autocast(device_type, enabled=False))
            # A chunk's graph lasts for a moment, so no budget or checkpoint is to see its saves.
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            for start in range(0, max(count, 1), size):
                rows = slice(start, start + size)
                parts = self._run_chunk(rows, seeds)
                results = results or [each.new_empty(count, *each.shape[1:]) for each in parts]
                for result in results:
                    result[rows] = parts.pop(0)
        return results

    def gradients(self) -> list[Tensor | None]:
        return [
            self._gradients[place].view(shape) if place in self._gradients else None
            for place, shape in enumerate(self._shapes)
        ]

    def _run_chunk(self, rows: slice, seeds: Seeds | None) -> list[Tensor]:
        with torch.set_grad_enabled(self._anchor.requires_grad):
            result = self._evaluate(rows)
        parts = [result] if isinstance(result, Tensor) else list(result)
        pairs = [
            (part, torch.ones_like(part) if seeds is None else seeds[index][rows])  # type: ignore[index]
            for index, part in enumerate(parts)
            if part.requires_grad and (seeds is None or seeds[index] is not None)
        ]
        if pairs:
            outputs, gradients = zip(*pairs, strict=True)
            torch.autograd.grad(outputs, self._anchor, gradients, allow_unused=True)
        return [each.detach() for each in parts] if seeds is None else []

    def _evaluate(self, rows: slice) -> Any:
        values: dict[int, Any] = {}
        for place, step in enumerate(self._program.steps, len(self._leaves)):
            if step.function is None:
                values[place] = self._tap(step.inputs, self._product, self._of_product, step, rows)
                continue
            for each in step.inputs:
                if each not in values:
                    values[each] = self._tap([each], self._leaf, self._of_leaf, each, rows)
            values[place] = step.function(*[values[each] for each in step.inputs])
            for each in step.inputs:
                if self._last_uses[each] is step:
                    values.pop(each, None)
        return values[place]

    def _tap(self, leaves: Sequence[int], produce: Any, consume: Any, *args: Any) -> Any:
        if not any(self._wanted[each] for each in leaves):
            return produce(*args)
        return _Tap.apply(self._anchor, *(functools.partial(f, *args) for f in (produce, consume)))

    def _leaf(self, place: int, rows: slice) -> Tensor:
        leaf = self._leaves[place]
        return (leaf[rows] if self._program.is_per_token[place] else leaf).detach()

    def _of_leaf(self, place: int, rows: slice, gradient: Tensor) -> None:
        if self._program.is_per_token[place]:
            self._gradient(place)[rows] = gradient
        else:
            self._gradient(place).add_(gradient)

    def _product(self, step: Step, rows: slice) -> Tensor:
        hidden, *parameters = step.inputs
        casts = [self._cast(each, step.dtype) for each in parameters]
        return functional.linear(self._leaves[hidden][rows].to(step.dtype), *casts)

    def _of_product(self, step: Step, rows: slice, gradient: Tensor) -> None:
        hidden, weight, *bias = step.inputs
        if self._wanted[hidden]:
            self._gradient(hidden)[rows] = gradient @ self._cast(weight, step.dtype)
        if self._wanted[weight]:
            inputs = self._leaves[hidden][rows].to(step.dtype)
            _add_product(self._gradient(weight), gradient.T, inputs)
        if bias and self._wanted[bias[0]]:
            total = self._gradient(bias[0])
            total += gradient.sum(0, dtype=total.dtype)

    def _cast(self, place: int, dtype: torch.dtype) -> Tensor:
        if (place, dtype) not in self._casts:
            self._casts[place, dtype] = self._leaves[place].to(dtype)
        return self._casts[place, dtype]

    def _gradient(self, place: int) -> Tensor:
        """It is made on first use, so a leaf that no gradient reaches has none."""
        if place not in self._gradients:
            leaf = self._leaves[place]
            if self._program.is_per_token[place]:
                self._gradients[place] = leaf.new_empty(leaf.shape)
            else:
                self._gradients[place] = leaf.new_zeros(leaf.shape, dtype=wide(leaf.dtype))
        return self._gradients[place]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, out=total)
        return
    # The product needs a temporary, so take as many rows at once as make it the size of `left`.
    rows = max(left.numel() // right.shape[1], 1)
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += factor @ right


def all_values(recipe: Recipe) -> Tensor:
    """The tensor itself, with no graph. `backward` gives its gradients."""
    with torch.no_grad():
        (rows,) = _Loop(*recipe.compile()).run()
        return recipe.from_rows(rows, recipe.row)


def backward(
    program: Program, tensors: Sequence[Tensor], wanted: Sequence[bool], seeds: Seeds
) -> list[Tensor | None]:
    """Runs the chunks again, and returns the gradients of `tensors`."""
    _refuse_second_derivatives()
    loop = _Loop(program, tensors, wanted)
    loop.run(seeds)
    return loop.gradients()


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A chunked loss has no second derivative, so backward cannot have create_graph=True."
        )


def token_values(recipe: Recipe) -> list[Tensor]:
    """The results of the recipe's last op, each with a row for each token."""
    program, tensors = recipe.compile()
    return [with_hooks(each, recipe) for each in _TokenValues.apply(program, *tensors)]


def summed_loss(recipe: Recipe, is_constant: Tensor) -> Tensor:
    """The sum of the tokens' losses, in at least float32. `is_constant` is true if none counts."""
    program, tensors = recipe.compile()
    if not torch.is_grad_enabled() or any(each.dtype == torch.float16 for each in program.steps):
        return with_hooks(_total(*_TokenValues.apply(program, *tensors)), recipe)
    return with_hooks(_SummedLoss.apply(program, is_constant, *tensors), recipe)


def with_hooks(result: Tensor, recipe: Recipe) -> Tensor:
    if result.requires_grad:
        for hook in recipe.hooks:
            result.register_hook(hook)
    return result


def _total(losses: Tensor) -> Tensor:
    return losses.sum(dtype=wide(losses.dtype))


class _TokenValues(torch.autograd.Function):
    """Runs the chunks again in backward."""

    @staticmethod
    def forward(ctx: Any, program: Program, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.program = program
        ctx.save_for_backward(*tensors)
        return tuple(_Loop(program, tensors).run())

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        for tensor, probe in zip(tensors, ctx.program.probes, strict=True):
            check_weight(tensor, probe)
        return None, *backward(ctx.program, tensors, ctx.needs_input_grad[1:], seeds)


class _SummedLoss(torch.autograd.Function):
    """See Note [Gradients in the forward pass]."""

    @staticmethod
    def forward(ctx: Any, program: Program, is_constant: Tensor, *tensors: Tensor) -> Any:
        loop = _Loop(program, tensors, ctx.needs_input_grad[2:])
        (losses,) = loop.run()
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
        # A mean of no tokens has an infinite gradient, and torch's loss still passes on zeros.
        scale = gradient.masked_fill(ctx.is_constant, 0)
        multiply: Callable[[Tensor, Tensor], Tensor] = Tensor.mul
        if not backward_keeps_graph():
            multiply, ctx.gradients, ctx.is_constant = Tensor.mul_, None, None
        # With no dimensions, the scale would be rounded to bfloat16 before the multiplication.
        scaled = [
            None if each is None else multiply(each, scale.to(each.device).view([1] * each.dim()))
            for each in gradients
        ]
        return None, None, *scaled
