"""The block in which a model's output head returns lazy logits, and the checks on its loss.

While the head runs, a torch function mode catches its linear layers. The mode sees the weight that
the layer really uses, after FSDP has gathered it or a parametrization has computed it.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_storage_ext import _C
from torch_storage_ext._torch.deferral import is_compiled, is_sharded
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext._torch.reruns import Reach
from torch_storage_ext.integrations._loss import losses, ops, sizing, views
from torch_storage_ext.integrations._loss.chunks import wide
from torch_storage_ext.integrations._loss.logits import LazyLogits, Tally, obstacle_in
from torch_storage_ext.integrations._loss.recipe import Leaf, Op, Recipe
from torch_storage_ext.integrations._loss.tiles import sized_tiles
from torch_storage_ext.integrations._loss.weight import HeadWeight
from torch_storage_ext.integrations._patching import shared

LazyLogits.shortcuts.update({**ops.SHORTCUTS, **views.SHORTCUTS, **losses.SHORTCUTS})
_COMPILED = "the whole model is compiled. Compile each of its layers instead"


def cannot_chunk(model: nn.Module, cause: str) -> RuntimeError:
    return RuntimeError(f"The loss of {type(model).__name__} cannot be chunked, because {cause}.")


class ChunkedModel:
    """One language model's part of a `chunking` block."""

    def __init__(self, model: nn.Module, head: nn.Module, tally: Tally, reach: Reach) -> None:
        self.model, self.head, self.tally, self.reach = model, head, tally, reach
        self._words, self._width = max(
            (getattr(each, "out_features", 0), getattr(each, "in_features", 0))
            for each in head.modules()
        )
        if not self._words:
            name = type(head).__name__
            raise cannot_chunk(model, f"its output head, of class {name}, has no linear layer")
        self.mode = ExitStack()  # Holds the mode while the head runs.
        self.has_run_head = False
        self._has_labels = False
        self._count_before_call = 0
        self._weights = weakref.WeakSet[HeadWeight]()
        self._trained_weights = weakref.WeakSet[HeadWeight]()

    def begin_call(self, *, has_labels: bool) -> None:
        self._count_before_call = self.tally.chunked_count
        self._has_labels, self.has_run_head = has_labels, False
        self.tally.running_models.add(self)

    def end_call(self, loss: object = None) -> None:
        self._has_labels = False
        self.tally.running_models.discard(self)
        for weight in self._weights:
            weight.is_late = True
        self._weights.clear()
        if isinstance(loss, Tensor) and loss.dim() == 0:
            self.require_chunked(loss, self._count_before_call)

    def require_chunked(self, loss: Tensor, count_before: int = 0) -> None:
        """Raises unless all of `loss` was chunked."""
        if self.tally.obstacle and (cause := obstacle_in(loss)):
            raise cannot_chunk(self.model, cause)
        if self.tally.chunked_count > count_before:
            return
        if not self.has_run_head:
            cause = "it never calls its output head. Another library may have replaced its forward"
        else:
            cause = "it is not computed from what a linear layer in the output head returns"
        raise cannot_chunk(self.model, self.tally.obstacle or cause)

    def defer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """Lazy logits for a linear layer in the head, if it is one that gives logits."""
        if weight.dim() != 2 or len(weight) != self._words:
            return None  # The first half of an adapter, for one.
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        for each in [input, weight] if bias is None else [input, weight, bias]:
            if not ops.is_plain(each):
                self.tally.obstacle = f"its output head works on a {type(each).__name__}"
                return None
        sizes = {"tokens": input.shape[:-1].numel(), "width": self._width}
        sum_bytes = weight.requires_grad * weight.numel() * wide(weight.dtype).itemsize
        _C.note_chunked_loss(input.device, sizing.chunk_growth(**sizes), sum_bytes)
        is_generating = self._is_only_for_logits() and input.dim() == 3 and input.shape[1] == 1
        if is_generating or not sizing.is_worth_chunking(**sizes, words=self._words):
            self.tally.chunked_count += 1
            return None
        product, shape = self._product(input, weight, bias), (*input.shape[:-1], self._words)
        chunk_tokens = self.tally.chunk_tokens or sizing.chunk_tokens(**sizes)
        recipe = Recipe(
            product, shape, (input.dim() - 1,), product.dtype, input.device, chunk_tokens
        )
        recipe.hooks.append(self.copy_trained_weights)
        return LazyLogits.of(recipe, self.tally)

    def _is_only_for_logits(self) -> bool:
        return not (torch.is_grad_enabled() or self._has_labels)

    def _product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Op:
        """See Note [Reading the logits late]."""
        copies = is_sharded(self.head) or self._is_only_for_logits()
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        if (copies or is_trained) and input.shape[:-1].numel() <= weight.shape[1]:
            # The logits are smaller than a copy of the weight, or than a sum of its gradients.
            logits = functional.linear(input, weight, bias)
            return Op(Tensor.contiguous, (Leaf(logits, is_per_token=True),), logits.dtype)
        # A trial with the real weight would leave a cast of it in autocast's cache.
        dtype = functional.linear(
            input.new_empty(0, input.shape[-1]),
            weight.new_empty(0, weight.shape[-1]),
            None if bias is None else bias.new_empty(0),
        ).dtype
        held = HeadWeight(weight, copies=copies)
        held.is_late = self not in self.tally.running_models
        self._weights.add(held)
        if weight.requires_grad:
            self._trained_weights.add(held)
        leaves = Leaf(input.clone(), is_per_token=True), Leaf(held)
        return Op(None, leaves if bias is None else (*leaves, Leaf(bias.clone())), dtype)

    def copy_trained_weights(self, gradient: object = None) -> None:
        """See Note [Reading the logits late]."""
        for weight in list(self._trained_weights):
            weight.copy()
        self._trained_weights.clear()


class _DeferringLinears(TorchFunctionMode):
    def __init__(self, block: ChunkedModel) -> None:
        super().__init__()
        self._block = block
        self._grad_mode = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # If gradients have been turned off, this is the inside of a custom Function.
        if func is functional.linear and torch.is_grad_enabled() == self._grad_mode:
            logits = self._block.defer(*args, **kwargs)
            if logits is not None:
                return logits
        return func(*args, **kwargs)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks: list[ChunkedModel] = []


_thread = _ThreadState()


@contextlib.contextmanager
def chunking(model: nn.Module, chunk_tokens: int | None = None) -> Iterator[list[ChunkedModel]]:
    """`chunked_loss`, with a fixed size of chunk if one is given."""
    found = dict(_language_models(model))
    if not found:
        raise cannot_chunk(model, "it has no `get_output_embeddings()` that returns a module")
    blocks = [_block_of(each) for each in found]
    if all(blocks):  # An outer block is already at work.
        yield [block for block in blocks if block]
        return
    # One loss may take the logits of several models, so their blocks count together.
    outer = (each.tally for each in _thread.blocks if each.reach.includes_caller())
    tally = next((each for each in outer if each.chunk_tokens == chunk_tokens), Tally(chunk_tokens))
    reach = Reach(functools.partial(chunking, model, chunk_tokens))
    with ExitStack() as stack:
        stack.enter_context(sized_tiles(tally, reach))
        yield [
            stack.enter_context(_opened(ChunkedModel(*pair, tally, reach)))
            for pair in found.items()
        ]


def _language_models(module: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """The outermost modules that know their output head, each with that head."""
    head = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = module.get_output_embeddings()  # type: ignore[operator]
    if isinstance(head, nn.Module):
        found = [(module, head)]
    else:
        found = [pair for child in module.children() for pair in _language_models(child)]
    if found and is_compiled(module):
        raise cannot_chunk(module, _COMPILED)
    return found


@contextlib.contextmanager
def _opened(block: ChunkedModel) -> Iterator[ChunkedModel]:
    # torch calls no forward hook after a KeyboardInterrupt, so the block ends the mode and call.
    with shared(_model_hooks, block.model), shared(_head_hooks, block.head), block.mode:
        _thread.blocks.append(block)
        try:
            yield block
        finally:
            _thread.blocks.remove(block)
            block.end_call()
    block.copy_trained_weights()


# The hooks find the block by thread and module, so they do nothing on a copy of the model.
@contextlib.contextmanager
def _model_hooks(model: nn.Module) -> Iterator[None]:
    with (
        model.register_forward_pre_hook(_before_model, with_kwargs=True),
        model.register_forward_hook(_after_model, always_call=True),
    ):
        yield


@contextlib.contextmanager
def _head_hooks(head: nn.Module) -> Iterator[None]:
    with (
        head.register_forward_pre_hook(_before_head),
        head.register_forward_hook(_after_head, always_call=True),
    ):
        yield


def _block_of(module: nn.Module) -> ChunkedModel | None:
    for block in reversed(_thread.blocks):
        if (module is block.model or module is block.head) and block.reach.includes_caller():
            return block
    return None


def _before_model(model: nn.Module, args: object, kwargs: Mapping[str, object]) -> None:
    if torch.compiler.is_compiling():
        _refuse_compiled(model)
    elif block := _block_of(model):
        block.begin_call(has_labels=kwargs.get("labels") is not None)


@outside_dynamo
def _refuse_compiled(model: nn.Module) -> None:
    if _block_of(model):
        raise cannot_chunk(model, _COMPILED)


def _after_model(model: nn.Module, args: object, output: object) -> None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, tuple) and output:
        output = output[0]
    if block := _block_of(model):
        block.end_call(output)


def _before_head(head: nn.Module, args: object) -> None:
    if block := _block_of(head):
        block.has_run_head = True
        block.reach.extend_to_second_runs()
        block.mode.enter_context(_DeferringLinears(block))


def _after_head(head: nn.Module, args: object, output: object) -> None:
    if block := _block_of(head):
        block.mode.close()
