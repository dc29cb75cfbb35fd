"""How to compute the logits of any tokens: a small graph, in which each value has a row a token.

It begins with a product for the head, and one more for each adapter on it. The ops that follow
never mix rows, so picking other tokens only changes the leaves.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_storage_ext.integrations._loss.weight import HeadWeight

Hook = Callable[[Tensor], Any]
Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Leaf:
    """A tensor that nobody else can write to, or the head's weight.

    Attributes:
        is_per_token: If so, it has the shape of the tokens and one more dimension. If not, every
            chunk gets all of it.
    """

    source: Tensor | HeadWeight
    is_per_token: bool = False
    is_detached: bool = False

    @property
    def tensor(self) -> Tensor:
        tensor = self.source.tensor if isinstance(self.source, HeadWeight) else self.source
        return tensor.detach() if self.is_detached else tensor

    def read(self) -> Tensor:
        """The tensor, once it is certain to hold the right values."""
        if isinstance(self.source, HeadWeight):
            self.source.check()
        if self.tensor.is_inference() and torch.is_grad_enabled():
            return self.tensor.clone()  # Autograd could not save it.
        return self.tensor


@dataclass(frozen=True, eq=False)
class Op:
    """`function(*inputs)`. With no function, a linear layer of leaves, computed in `dtype`."""

    function: Function | None
    inputs: tuple["Node", ...]
    dtype: torch.dtype


Node = Leaf | Op


class Step(NamedTuple):
    """An `Op` whose inputs are positions among a program's leaves and then its steps."""

    function: Function | None
    inputs: tuple[int, ...]
    dtype: torch.dtype


class Program(NamedTuple):
    """A recipe without its tensors, so that autograd can keep it and still own those.

    Attributes:
        probes: For each leaf, what `check_weight` needs before the program runs again.
    """

    is_per_token: tuple[bool, ...]
    probes: tuple[Tensor | None, ...]
    steps: tuple[Step, ...]
    token_count: int
    chunk_tokens: int


@dataclass(frozen=True, eq=False)
class Recipe:
    """A tensor that has not been computed.

    Attributes:
        row_dims: The dimensions that make up a token's row. That is the one of the words, but a
            single word has none, and a stack of logits has two. The others are the tokens'.
        hooks: To be called before any gradient passes through these logits. They must not care
            which gradient they are given, or how often.
    """

    node: Node
    shape: tuple[int, ...]
    row_dims: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    chunk_tokens: int
    hooks: list[Hook] = field(default_factory=list)

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(size for dim, size in enumerate(self.shape) if dim not in self.row_dims)

    @property
    def row(self) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in self.row_dims)

    @property
    def has_words_last(self) -> bool:
        return self.row_dims == (len(self.shape) - 1,)

    def no_rows(self) -> Tensor:
        """A chunk of no tokens, on which to try an op."""
        return torch.empty(0, math.prod(self.row), dtype=self.dtype, device=self.device)

    def rows_last(self, tensor: Tensor) -> Tensor:
        """Moves the dimensions of a tensor that has this one's."""
        return tensor.movedim(self.row_dims, tuple(range(-len(self.row_dims), 0)))

    def from_rows(self, rows: Tensor, row: tuple[int, ...]) -> Tensor:
        """Arranges a row for each token as this tensor's rows are arranged."""
        whole = rows.reshape((*self.tokens, *row))
        return whole.movedim(tuple(range(-len(row), 0)), self.row_dims) if row else whole

    def select(self, pick: Callable[[Tensor], Tensor]) -> "Recipe":
        """Other tokens, with the words last. `pick` must leave the last dimension alone."""
        tokens: list[int] = []

        def picked(leaf: Leaf) -> Leaf:
            if not leaf.is_per_token:
                return leaf
            tensor = pick(leaf.tensor)
            tokens[:] = tensor.shape[:-1]
            return Leaf(tensor, is_per_token=True)

        node = self._with_leaves(picked)
        return replace(self, node=node, shape=(*tokens, *self.row), row_dims=(len(tokens),))

    def detached(self) -> "Recipe":
        def detach(leaf: Leaf) -> Leaf:
            if isinstance(leaf.source, Tensor):  # This lets go of its graph.
                return replace(leaf, source=leaf.source.detach())
            return replace(leaf, is_detached=True)

        return replace(self, node=self._with_leaves(detach), hooks=[])

    def tensors(self) -> list[Tensor]:
        """Those of the leaves, for their places in autograd's graph."""
        return [each.tensor for each in in_order([self.node]) if isinstance(each, Leaf)]

    def compile(self) -> tuple[Program, list[Tensor]]:
        """The program, and the tensors of its leaves."""
        nodes = in_order([self.node])
        leaves = [each for each in nodes if isinstance(each, Leaf)]
        ops = [each for each in nodes if isinstance(each, Op)]
        places = {node: place for place, node in enumerate([*leaves, *ops])}
        program = Program(
            tuple(each.is_per_token for each in leaves),
            tuple(e.source.probe if isinstance(e.source, HeadWeight) else None for e in leaves),
            tuple(Step(op.function, tuple(places[e] for e in op.inputs), op.dtype) for op in ops),
            math.prod(self.tokens),
            self.chunk_tokens,
        )
        return program, [each.read() for each in leaves]

    def _with_leaves(self, change: Callable[[Leaf], Leaf]) -> Node:
        changed: dict[Node, Node] = {}
        for node in in_order([self.node]):
            if isinstance(node, Leaf):
                changed[node] = change(node)
            else:
                changed[node] = replace(node, inputs=tuple(changed[each] for each in node.inputs))
        return changed[self.node]


def in_order(roots: Iterable[Node], found: dict[Node, None] | None = None) -> dict[Node, None]:
    """Each node of a graph once, after its inputs."""
    found = {} if found is None else found
    for node in roots:
        if node not in found:
            in_order(node.inputs if isinstance(node, Op) else (), found)[node] = None
    return found
