"""The tensor that stands for logits that have not been computed.

Note [Lazy logits are real to autograd]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
A `LazyLogits` has a true `grad_fn`, its views are true views, and any op that reaches the
dispatcher computes its values and runs on those. So it is right in any code, even a custom
`autograd.Function`, which no override can see. Only memory depends on the shortcuts. Native code
that goes around the dispatcher, and asks for the address, gets an error.

A shortcut works from the recipe, and goes around the tensor's own `grad_fn`. That is right only
while the recipe still describes the tensor, which `LazyLogits.recipe` decides. It also means that
no gradient arrives at that `grad_fn`, so each way to ask for one is refused.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from torch_storage_ext._torch.deferral import (
    backward_keeps_graph,
    is_fsdp_hook,
    is_tracker_hook,
    name_in_torch,
    only_reads,
    skipping_subclasses,
    without_data,
)
from torch_storage_ext._torch.pytree import tree_leaves, tree_map_only
from torch_storage_ext._torch.schemas import is_inplace_view
from torch_storage_ext.integrations._loss.chunks import all_values, backward, with_hooks
from torch_storage_ext.integrations._loss.recipe import Recipe

# Views that need no values. Any other view is a plain tensor, which may be written to unseen.
_VIEWS = {"as_strided", "detach", "alias", "view", "select", "slice", "transpose", "permute"}
# These reach a tensor's memory without the dispatcher. The second set lets the caller write to it.
_READERS = {"__repr__", "__format__", "tolist", "__deepcopy__", "__reduce_ex__"}
_EXPOSERS = {"data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__"}


@dataclass
class Tally:
    """What a thread's blocks share with their logits.

    Attributes:
        chunk_tokens: A fixed size of chunk, or None to follow the shapes.
        chunked_count: How many results have been computed in chunks, or were too small to need it.
        obstacle: The last thing that stood in the way of chunking.
        running_models: The blocks whose models have been called, and have not yet returned.
    """

    chunk_tokens: int | None = None
    chunked_count: int = 0
    obstacle: str | None = None
    running_models: set[object] = field(default_factory=set)


class _Memory:
    """The memory that a `LazyLogits` shares with its views. It is filled on first use."""

    def __init__(self, recipe: Recipe, layout: Tensor, tally: Tally) -> None:
        self.recipe, self.layout, self.tally = recipe, layout, tally
        self.filled: Tensor | None = None
        self.is_exposed = False  # It may have been written to, and so differ from the recipe.
        self.obstacles: list[str] = []

    def note(self, obstacle: str) -> None:
        self.tally.obstacle = obstacle
        self.obstacles[:] = self.obstacles or [obstacle]

    def fill(self) -> Tensor:
        if self.filled is None:
            values, strides = all_values(self.recipe), self.layout.stride()
            if values.stride() != strides:
                values = values.new_empty_strided(values.shape, strides).copy_(values)
            self.filled = values
        return self.filled


class _Description(NamedTuple):
    """A tensor's recipe, and what was true of the tensor when it got that."""

    recipe: Recipe
    recipe_of_base: Recipe
    grad_fn: object


class LazyLogits(Tensor):
    """See Note [Lazy logits are real to autograd]."""

    # By the function's name. A shortcut that returns None does not apply.
    shortcuts: ClassVar[dict[str, Callable[..., Any]]] = {}

    _memory: _Memory
    _description: _Description | None = None

    @staticmethod
    def of(recipe: Recipe, tally: Tally, like: Tensor | None = None) -> "LazyLogits":
        """New logits. They are contiguous, or have their dimensions in the order of `like`."""
        like = torch.empty(recipe.shape, device="meta") if like is None else like
        memory = _Memory(recipe, torch.empty_like(like, dtype=recipe.dtype), tally)
        made: LazyLogits = _Link.apply(recipe, memory, None, *recipe.tensors())
        with_hooks(made._describe(recipe), recipe)
        return made

    def view_of(self, recipe: Recipe, layout: Tensor) -> "LazyLogits":
        """A view with the sizes, strides and offset of `layout`, which `recipe` describes."""
        view = self.as_strided(layout.shape, layout.stride(), layout.storage_offset())
        return cast(LazyLogits, view)._describe(recipe)

    def overwrite(self, recipe: Recipe) -> "LazyLogits | None":
        """An in-place op. None if these logits are a view, or have been computed."""
        if self._recipe_of_values() is not self._memory.recipe or self._memory.filled is not None:
            return None
        _Link.apply(recipe, self._memory, self, *recipe.tensors())
        self._memory.recipe = recipe
        return self._describe(recipe)

    @property
    def tally(self) -> Tally:
        return self._memory.tally

    @property
    def recipe(self) -> Recipe | None:
        """None if it would not give this tensor's values, and the gradients that are wanted now."""
        if (recipe := self._recipe_of_values()) is None:
            return None
        if not (self.requires_grad and torch.is_grad_enabled()):
            return recipe.detached()
        if self.grad_fn is not None and self.grad_fn is cast(Any, self._description).grad_fn:
            return recipe
        self._memory.note(
            "the logits went through a custom Function, as they do on leaving DDP with "
            "find_unused_parameters=True"
        )
        return None

    def _recipe_of_values(self) -> Recipe | None:
        known, memory = self._description, self._memory
        if known is None or memory.is_exposed or memory.recipe is not known.recipe_of_base:
            return None
        return known.recipe

    def _describe(self, recipe: Recipe) -> "LazyLogits":
        self._description = _Description(recipe, self._memory.recipe, self.grad_fn)
        return self

    def _read(self, reader: str, *, may_write: bool) -> Tensor:
        memory, own = self._memory, self._recipe_of_values()
        memory.note(f"`{reader}` needs all the logits at once")
        is_small_part = own is not None and 2 * self.numel() <= memory.layout.numel()
        if own is not None and is_small_part and not may_write and memory.filled is None:
            return all_values(own)
        whole = memory.fill()
        memory.is_exposed |= may_write
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def meta_layout(self) -> Tensor:
        """A meta tensor that is laid out like this one."""
        whole = torch.empty(self._memory.layout.numel(), dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def register_hook(self, hook: Any) -> Any:
        hooks = (self._description or self._memory).recipe.hooks
        if hook not in hooks and not is_tracker_hook(hook):
            if is_fsdp_hook(hook):
                hooks.append(hook)
            else:
                _refuse_gradient("register_hook", self)
        return super().register_hook(hook)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_in_torch(func), dict(kwargs or {})
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        shortcut = cls.shortcuts.get(name) if args and kwargs.get("out") is None else None
        if shortcut and (result := shortcut(func, *args, **kwargs)) is not None:
            return result
        if name in _READERS or name in _EXPOSERS:
            values = args[0]._read(name, may_write=name in _EXPOSERS)
            return func(values.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
        if name == "data=":
            raise RuntimeError(
                "The `data` of the logits of a chunked loss cannot be replaced. Use an op that "
                "returns a new tensor."
            )
        if func is torch.autograd.grad:
            _refuse_gradient("torch.autograd.grad", args[1])
        # `backward(inputs=...)` retains a gradient without asking.
        elif name == "retain_grad" or (name == "grad" and args[0].retains_grad):
            _refuse_gradient(name, args[0])
        return skipping_subclasses(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "aten" and name in _VIEWS:
            base = args[0]
            layout = func(base.meta_layout(), *args[1:], **kwargs)
            if layout.dtype == base.dtype:
                alias = _over(base._memory, layout)
                alias._description = base._description if name == "detach" else None
                return alias
        if is_inplace_view(func):
            raise RuntimeError(
                f"`{name}` cannot change the layout of the logits of a chunked loss. Use an op "
                "that returns a new tensor."
            )
        read = only_reads(func, args, kwargs)

        def fill(logits: LazyLogits) -> Tensor:
            may_write = id(logits) not in read
            if may_write and name.startswith("_foreach"):  # Autograd would miss the write.
                torch.autograd.graph.increment_version(logits)
            return logits._read(name, may_write=may_write)

        args, kwargs = tree_map_only(cls, fill, (args, kwargs))
        return func(*args, **kwargs)


def _over(memory: _Memory, layout: Tensor) -> LazyLogits:
    made = without_data(LazyLogits, layout, memory.recipe.device)
    made._memory = memory
    return made


def _refuse_gradient(asker: str, tensors: object) -> None:
    if any(isinstance(each, LazyLogits) and not each.is_leaf for each in tree_leaves(tensors)):
        raise RuntimeError(
            f"`{asker}` cannot be used on the logits of a chunked loss, because their gradient "
            "never exists in one piece."
        )


class _Link(torch.autograd.Function):
    """The `grad_fn` of lazy logits. It gets a gradient only if they were used in full."""

    @staticmethod
    def forward(
        ctx: Any, recipe: Recipe, memory: _Memory, target: LazyLogits | None, *tensors: Any
    ) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.recipe, ctx.logits_obstacles = recipe, memory.obstacles
        if target is None:
            return _over(memory, memory.layout)
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        recipe = ctx.recipe
        if not backward_keeps_graph():
            ctx.recipe = None
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if recipe is None:
            raise RuntimeError(
                "Trying to backward through the logits of a chunked loss a second time. Pass "
                "retain_graph=True to the first backward pass."
            )
        warnings.warn(
            f"A part of the loss was not chunked, because {_cause(ctx)}. The gradients are right, "
            "but that part takes as much memory as without `chunked_loss`.",
            RuntimeWarning,
            stacklevel=1,
        )
        program, tensors = recipe.compile()
        seed = recipe.rows_last(gradient).reshape(program.token_count, math.prod(recipe.row))
        return None, None, None, *backward(program, tensors, ctx.needs_input_grad[3:], [seed])


def _cause(link: Any) -> str:
    return str(next(iter(link.logits_obstacles), "it needs all the logits at once"))


def obstacle_in(loss: Tensor) -> str | None:
    """Why some of the gradient of `loss` goes through logits in full, if any does."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if hasattr(node, "logits_obstacles"):
            return _cause(node)
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(each for each, _ in node.next_functions)
    return None
