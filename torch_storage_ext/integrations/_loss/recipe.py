"""How to compute the logits of any tokens: linear layers, and then pointwise ops.

A head has one linear layer, or one more for each adapter on it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_storage_ext._torch.deferral import write_count

Hook = Callable[[Tensor], Any]


class Source:
    """A tensor that will be read later, and must by then be unchanged."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._write_count = write_count(tensor)

    def is_unchanged(self) -> bool:
        return write_count(self.tensor) == self._write_count

    def copy(self) -> None:
        """Makes later changes harmless. Gradients still reach the original."""
        if self.is_unchanged():
            with torch.enable_grad():
                self.tensor = self.tensor.clone()
            self._write_count = write_count(self.tensor)


class Linear(NamedTuple):
    """`hidden` has the shape of the logits, except for its last dimension."""

    hidden: Source
    weight: Source
    bias: Source | None


class Formula(NamedTuple):
    """A recipe without its tensors, so that autograd can keep it and still own those.

    Attributes:
        finish: Takes what it needs from the linear layers' outputs and from the operands, in order,
            and returns the logits.
        linear_dtypes: What each linear layer computes in. Autocast's choice is recorded here, and
            recipes then run with autocast off.
        op_dtypes: The result of each pointwise op.
    """

    finish: Callable[[Iterator[Tensor], Iterator[Tensor]], Tensor]
    linear_dtypes: tuple[torch.dtype, ...]
    op_dtypes: tuple[torch.dtype, ...] = ()

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Of every intermediate. The last is that of the logits."""
        return self.linear_dtypes + self.op_dtypes


@dataclass(frozen=True)
class Recipe:
    """Logits that have not been computed.

    Attributes:
        operands: Tensors that are the same for every token, such as a learned temperature.
        hooks: To be called before any gradient passes through these logits. They must not care
            which gradient they are given, or how often.
    """

    formula: Formula
    linears: tuple[Linear, ...]
    operands: tuple[Tensor, ...] = ()
    hooks: list[Hook] = field(default_factory=list)

    @staticmethod
    def of_linear(linear: Linear, dtype: torch.dtype, hook: Hook) -> "Recipe":
        return Recipe(Formula(lambda outputs, _: next(outputs), (dtype,)), (linear,), (), [hook])

    @staticmethod
    def of_op(
        op: Callable[..., Tensor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dtype: torch.dtype,
    ) -> "Recipe":
        """Each of `args` is a recipe, an operand or a constant."""
        parts = [_as_recipe(each) for each in args]
        finishes = [part.formula.finish for part in parts]

        def finish(outputs: Iterator[Tensor], operands: Iterator[Tensor]) -> Tensor:
            return op(*[each(outputs, operands) for each in finishes], **kwargs)

        formula = Formula(
            finish,
            tuple(each for part in parts for each in part.formula.linear_dtypes),
            (*(each for part in parts for each in part.formula.op_dtypes), dtype),
        )
        return Recipe(
            formula,
            tuple(each for part in parts for each in part.linears),
            tuple(each for part in parts for each in part.operands),
            list(dict.fromkeys(each for part in parts for each in part.hooks)),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tokens, and then the size of the vocabulary."""
        hidden, weight, _ = self.linears[0]
        return (*hidden.tensor.shape[:-1], weight.tensor.shape[0])

    @property
    def device(self) -> torch.device:
        return self.linears[0].hidden.tensor.device

    def select(self, pick: Callable[[Tensor], Tensor]) -> "Recipe":
        """The logits of other tokens. `pick` must leave the last dimension alone."""
        linears = [each._replace(hidden=Source(pick(each.hidden.tensor))) for each in self.linears]
        return replace(self, linears=tuple(linears))

    def is_current(self) -> bool:
        return all(each.is_unchanged() for linear in self.linears for each in linear if each)

    def tensors(self) -> list[Tensor | None]:
        """The hidden state, weight and bias of each linear layer, and then the operands."""
        if not self.is_current():
            raise RuntimeError(
                "These logits come from a chunked loss, so they are computed when they are first "
                "read. The output head's weight or input has been written to since the forward "
                "pass. Read the logits before that write."
            )
        sources = [each for linear in self.linears for each in linear]
        return [*(each.tensor if each else None for each in sources), *self.operands]


def _as_recipe(argument: Any) -> Recipe:
    if isinstance(argument, Recipe):
        return argument
    if isinstance(argument, Tensor):
        # It is no larger than one token's logits, so copying it is simpler than watching it.
        operand = argument.flatten().clone() if argument.dim() else argument.clone()
        return Recipe(Formula(lambda _, operands: next(operands), ()), (), (operand,))
    return Recipe(Formula(lambda *_: argument, ()), ())
