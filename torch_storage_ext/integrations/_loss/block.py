"""The block in which a model's output head returns lazy logits, and the checks on its loss.

While the head runs, a torch function mode catches its linear layers. The mode sees the weight that
the layer really uses, after FSDP has gathered it or a parametrization has computed it.

Note [Reading the logits late]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Code may keep the model's output, and read the logits after the optimizer has changed the head. Not
every optimizer leaves a trace of its writes. So logits that are still alive when backward begins or
the block ends get their own copy of a trainable weight. Usually they are gone by then, and nothing
is copied. FSDP may free the weight as soon as the head returns, so there it is copied at once.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_storage_ext._torch.deferral import is_compiled, is_sharded
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.integrations._loss.logits import LazyLogits, Tally, needs_all_logits
from torch_storage_ext.integrations._loss.ops import is_plain
from torch_storage_ext.integrations._loss.recipe import Linear, Recipe, Source
from torch_storage_ext.integrations._loss.tiles import sized_tiles

_COMPILED = "the whole model is compiled. Compile each of its layers instead"


def cannot_chunk(model: nn.Module, cause: str) -> RuntimeError:
    return RuntimeError(f"The loss of {type(model).__name__} cannot be chunked, because {cause}.")


class Block:
    """One language model's part of a `chunking` block."""

    def __init__(self, model: nn.Module, head: nn.Module, tally: Tally) -> None:
        self.model, self.head, self.tally = model, head, tally
        self._words = max(getattr(each, "out_features", 0) for each in head.modules())
        if not self._words:
            name = type(head).__name__
            raise cannot_chunk(model, f"its output head, of class {name}, has no linear layer")
        self.mode = ExitStack()  # Holds the mode while the head runs.
        self.has_run_head = False
        self._count_before_call = 0
        self._trainable = weakref.WeakSet[Source]()

    def begin_call(self) -> None:
        self._count_before_call = self.tally.chunked_count
        self.tally.obstacle, self.has_run_head = None, False

    def check_call(self, loss: Tensor) -> None:
        """Raises unless all of the loss that the model has just returned was chunked."""
        self.require_chunked_loss(self._count_before_call)
        if self.tally.obstacle and needs_all_logits(loss):
            raise cannot_chunk(self.model, self.tally.obstacle)

    def require_chunked_loss(self, count_before: int = 0) -> None:
        if self.tally.chunked_count > count_before:
            return
        if not self.has_run_head:
            cause = "it never calls its output head. Another library may have replaced its forward"
        else:
            cause = "it is not a cross-entropy of what a linear layer in the output head returns"
        raise cannot_chunk(self.model, self.tally.obstacle or cause)

    def defer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """Lazy logits for a linear layer in the head, if it is one that gives logits."""
        tensors = [input, weight] if bias is None else [input, weight, bias]
        if weight.dim() != 2 or len(weight) != self._words or input.numel() == 0:
            return None  # The first half of an adapter, for one.
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        for each in tensors:
            if not is_plain(each) or each.layout != torch.strided:
                self.tally.note(f"its output head works on a {type(each).__name__}")
                return None
        # A trial with the real weight would leave a cast of it in autocast's cache.
        dtype = functional.linear(
            input.new_empty(0, input.shape[-1]),
            weight.new_empty(0, weight.shape[-1]),
            None if bias is None else bias.new_empty(0),
        ).dtype
        # See Note [Reading the logits late].
        sources = [Source(each) for each in tensors]
        for source in sources[1:]:
            if is_sharded(self.head):
                source.copy()
            elif source.tensor.requires_grad:
                self._trainable.add(source)
        linear = Linear(sources[0], sources[1], None if bias is None else sources[2])
        return LazyLogits.of(Recipe.of_linear(linear, dtype, self.copy_weights), self.tally)

    def copy_weights(self, gradient: object = None) -> None:
        """See Note [Reading the logits late]."""
        for source in list(self._trainable):
            source.copy()
        self._trainable.clear()


class _DeferringLinears(TorchFunctionMode):
    def __init__(self, block: Block) -> None:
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
        self.blocks: list[Block] = []


_thread = _ThreadState()


@contextlib.contextmanager
def chunking(model: nn.Module, chunk_tokens: int | None = None) -> Iterator[list[Block]]:
    """`chunked_loss`, with a fixed size of chunk if one is given."""
    found = dict(_language_models(model))
    if not found:
        raise cannot_chunk(model, "it has no `get_output_embeddings()` that returns a module")
    blocks = [_block_of(each) for each in found]
    if all(blocks):  # An outer block is already at work.
        yield [block for block in blocks if block]
        return
    tally = Tally(chunk_tokens)
    with ExitStack() as stack:
        stack.enter_context(sized_tiles(tally))
        yield [stack.enter_context(_hooked(Block(*pair, tally))) for pair in found.items()]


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
def _hooked(block: Block) -> Iterator[Block]:
    # The hooks find the block by thread and module, so they do nothing on a copy of the model.
    with (
        block.model.register_forward_pre_hook(_before_model),
        block.model.register_forward_hook(_after_model),
        block.head.register_forward_pre_hook(_before_head),
        block.head.register_forward_hook(_after_head, always_call=True),
        block.mode,  # torch calls no forward hook after a KeyboardInterrupt.
    ):
        _thread.blocks.append(block)
        try:
            yield block
        finally:
            _thread.blocks.remove(block)
    block.copy_weights()


def _block_of(module: nn.Module) -> Block | None:
    for block in reversed(_thread.blocks):
        if module is block.model or module is block.head:
            return block
    return None


def _before_model(model: nn.Module, args: object) -> None:
    if torch.compiler.is_compiling():
        _refuse_compiled(model)
    elif block := _block_of(model):
        block.begin_call()


@outside_dynamo
def _refuse_compiled(model: nn.Module) -> None:
    if _block_of(model):
        raise cannot_chunk(model, _COMPILED)


def _after_model(model: nn.Module, args: object, output: object) -> None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, tuple) and output:
        output = output[0]
    if (block := _block_of(model)) and isinstance(output, Tensor) and output.dim() == 0:
        block.check_call(output)


def _before_head(head: nn.Module, args: object) -> None:
    if block := _block_of(head):
        block.has_run_head = True
        block.mode.enter_context(_DeferringLinears(block))


def _after_head(head: nn.Module, args: object, output: object) -> None:
    if block := _block_of(head):
        block.mode.close()
