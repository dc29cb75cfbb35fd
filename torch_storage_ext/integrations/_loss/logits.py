"""The tensor that stands for logits that have not been computed.

Note [Lazy logits are real to autograd]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
A `LazyLogits` has a true `grad_fn`, its views are true views, and any op that reaches the
dispatcher computes its values and runs on those. So it is right in any code, even a custom
`autograd.Function`, which no override can see. Only memory depends on the shortcuts in ops.py.

A shortcut works from the recipe, and goes around the tensor's own `grad_fn`. That is right only
while the recipe still describes the tensor, which `LazyLogits.recipe` decides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from torch_storage_ext._torch.deferral import (
    backward_keeps_graph,
    is_fsdp_hook,
    is_tracker_hook,
    only_reads,
    skipping_subclasses,
    without_data,
)
from torch_storage_ext._torch.pytree import tree_map_only
from torch_storage_ext._torch.schemas import is_inplace_view
from torch_storage_ext.integrations._loss.chunks import all_logits, logits_backward, with_hooks
from torch_storage_ext.integrations._loss.recipe import Recipe

# Views that need no values. Any other view is a plain tensor, which may be written to unseen.
_VIEWS = {"as_strided", "detach", "alias", "view", "select", "slice", "transpose", "permute"}
# These reach a tensor's memory without the dispatcher. The second set lets the caller write to it.
_READERS = {"__repr__", "__format__", "tolist", "__deepcopy__", "__reduce_ex__"}
_EXPOSERS = {"data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__"}
_GET_DATA = cast(Any, Tensor.data).__get__


@dataclass
class Tally:
    """What a block shares with its logits.

    Attributes:
        chunk_tokens: A fixed size of chunk, or None to follow the shapes.
        chunked_count: How many losses have been chunked.
        obstacle: The first thing that stood in the way of chunking since the block last cleared it.
    """

    chunk_tokens: int | None = None
    chunked_count: int = 0
    obstacle: str | None = None

    def note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


class _Memory:
    """The memory that a `LazyLogits` shares with its views. It is filled on first use."""

    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        self.recipe = recipe
        self.tally = tally
        self.filled: Tensor | None = None
        self.is_exposed = False  # It may have been written to, and so differ from the recipe.

    def read(self, reader: str, *, may_write: bool) -> Tensor:
        self.is_exposed |= may_write
        self.tally.note(f"`{reader}` needs all the logits at once")
        if self.filled is None:
            self.filled = all_logits(self.recipe)
        return self.filled


class _Description(NamedTuple):
    """A tensor's recipe, and what was true of the tensor when it got that."""

    recipe: Recipe
    recipe_of_base: Recipe
    grad_fn: object
    requires_grad: bool
    had_gradients_on: bool


class LazyLogits(Tensor):
    """See Note [Lazy logits are real to autograd]."""

    # By the function's name. ops.py fills it. A shortcut that returns None does not apply.
    shortcuts: ClassVar[dict[str, Callable[..., Tensor | None]]] = {}

    _memory: _Memory
    _description: _Description | None = None

    @staticmethod
    def of(recipe: Recipe, tally: Tally) -> "LazyLogits":
        """New, contiguous logits."""
        made: LazyLogits = _Link.apply(recipe, tally, None, *recipe.tensors())
        with_hooks(made._describe(recipe), recipe)
        return made

    def view_of(self, recipe: Recipe, layout: Tensor) -> "LazyLogits":
        """A view with the sizes, strides and offset of `layout`, which `recipe` describes."""
        view = self.as_strided(layout.shape, layout.stride(), layout.storage_offset())
        return cast(LazyLogits, view)._describe(recipe)

    def overwrite(self, recipe: Recipe) -> "LazyLogits | None":
        """An in-place op. None if these logits are a view, or have been computed."""
        if self._memory.recipe is not self.recipe or self._memory.filled is not None:
            return None
        _Link.apply(recipe, self.tally, self, *recipe.tensors())
        self._memory.recipe = recipe
        return self._describe(recipe)

    @property
    def tally(self) -> Tally:
        return self._memory.tally

    @property
    def recipe(self) -> Recipe | None:
        """None if it would not give this tensor's values and gradients."""
        known = self._description
        if known is None or self._memory.is_exposed or not known.recipe.is_current():
            return None
        if (
            self._memory.recipe is known.recipe_of_base
            and self.grad_fn is known.grad_fn
            and self.requires_grad == known.requires_grad
        ):
            return known.recipe if known.had_gradients_on or not torch.is_grad_enabled() else None
        self.tally.note(
            "the logits were written to, or went through a custom Function, as they do on leaving "
            "DDP with find_unused_parameters=True"
        )
        return None

    def _describe(self, recipe: Recipe) -> "LazyLogits":
        self._description = _Description(
            recipe, self._memory.recipe, self.grad_fn, self.requires_grad, torch.is_grad_enabled()
        )
        return self

    def _filled(self, reader: str, *, may_write: bool) -> Tensor:
        whole = self._memory.read(reader, may_write=may_write)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _alias(self, layout: Tensor) -> "LazyLogits":
        alias = without_data(LazyLogits, layout, self.device)
        alias._memory = self._memory
        return alias

    def meta_layout(self) -> Tensor:
        """A meta tensor that is laid out like this one."""
        whole = torch.empty(self._memory.recipe.shape, dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def register_hook(self, hook: Any) -> Any:
        hooks = (self._description or self._memory).recipe.hooks
        if hook not in hooks and not is_tracker_hook(hook):
            if not is_fsdp_hook(hook):
                _refuse_gradient("register_hook")
            hooks.append(hook)
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        _refuse_gradient("retain_grad")

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        shortcut = cls.shortcuts.get(name)
        if shortcut and (result := shortcut(func, *args, **kwargs)) is not None:
            return result
        if name in _READERS or name in _EXPOSERS or func == _GET_DATA:
            filled = args[0]._filled(name, may_write=name not in _READERS)
            return func(filled.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
        return skipping_subclasses(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "aten" and name in _VIEWS:
            layout = func(args[0].meta_layout(), *args[1:], **kwargs)
            if layout.dtype == args[0].dtype:
                return args[0]._alias(layout)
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
            return logits._filled(name, may_write=may_write)

        args, kwargs = tree_map_only(cls, fill, (args, kwargs))
        return func(*args, **kwargs)


def _refuse_gradient(method: str) -> None:
    raise RuntimeError(
        f"`{method}` cannot be used on the logits of a chunked loss, because their gradient never "
        "exists in one piece."
    )


class _Link(torch.autograd.Function):
    """The `grad_fn` of lazy logits. It gets a gradient only if they were used in full."""

    @staticmethod
    def forward(
        ctx: Any, recipe: Recipe, tally: Tally, target: LazyLogits | None, *tensors: Any
    ) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.logits_recipe = recipe
        if target is not None:
            ctx.mark_dirty(target)
            return target
        layout = torch.empty(recipe.shape, dtype=recipe.formula.dtypes[-1], device="meta")
        made = without_data(LazyLogits, layout, recipe.device)
        made._memory = _Memory(recipe, tally)
        return made

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        recipe = ctx.logits_recipe
        if not backward_keeps_graph():
            ctx.logits_recipe = None
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        if recipe is None:
            raise RuntimeError(
                "Trying to backward through the logits of a chunked loss a second time. Pass "
                "retain_graph=True to the first backward pass."
            )
        return None, None, None, *logits_backward(recipe, gradient, ctx.needs_input_grad[3:])


def needs_all_logits(loss: Tensor) -> bool:
    """Whether some of the gradient of `loss` goes through logits that were computed in full."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if hasattr(node, "logits_recipe"):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(each for each, _ in node.next_functions)
    return False
