"""What `chunk_loss=True` does to a transformers trainer. See Note [Reaching the trainer]."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from torch_storage_ext.integrations._loss.block import Block, cannot_chunk, chunking
from torch_storage_ext.integrations._loss.tiles import only_sized_tiles
from torch_storage_ext.integrations._settings import refuse_unchunkable_settings
from torch_storage_ext.integrations._trainer import is_wrapped, wrap

# TRL's trainers compare the model's logits with those of these models.
_OTHER_MODELS = ("ref_model", "teacher_model")


class TrainerChunks:
    """The part of a callback that chunks."""

    def __init__(self, *, chunks_loss: bool) -> None:
        self.chunks_loss = chunks_loss
        self.is_on = chunks_loss
        self._has_chunked_loss = False

    def wrap_evaluation(self, trainer: Trainer, callback: TrainerCallback) -> None:
        """No event comes before an evaluation, so this lasts while the trainer has the callback."""
        if not is_wrapped(trainer, "prediction_step", callback):
            wrap(trainer, "prediction_step", functools.partial(self._predict, trainer), callback)

    def wrap_training(self, trainer: Trainer, callback: TrainerCallback, undo: ExitStack) -> None:
        refuse_unchunkable_settings(trainer.args)
        self._has_chunked_loss = False
        self.wrap_evaluation(trainer, callback)  # The callback may have been added late.
        for name, around in (("training_step", self._train), ("compute_loss", self._compute_loss)):
            undo.callback(wrap(trainer, name, functools.partial(around, trainer), callback))

    def check_step(self, model: nn.Module) -> None:
        if self.chunks_loss and not self._has_chunked_loss:
            raise cannot_chunk(model, "this trainer does not call its compute_loss method")

    def _train(self, trainer: Trainer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with only_sized_tiles():  # GRPO scores what it has generated before it computes the loss.
            return step(*args, **kwargs)

    def _predict(
        self,
        trainer: Trainer,
        step: Callable[..., Any],
        model: nn.Module,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with _chunked_losses(trainer, model):
            return step(model, *args, **kwargs)

    def _compute_loss(
        self,
        trainer: Trainer,
        compute: Callable[..., Any],
        model: nn.Module,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with _chunked_losses(trainer, model) as block:
            result = compute(model, *args, **kwargs)
            # The trainer may have computed the loss itself, or added to it.
            block.require_chunked(result[0] if isinstance(result, tuple) else result)
        self._has_chunked_loss = True
        return result


@contextlib.contextmanager
def _chunked_losses(trainer: Trainer, model: nn.Module) -> Iterator[Block]:
    with chunking(model) as blocks, ExitStack() as stack:
        for name in _OTHER_MODELS:
            if isinstance(other := getattr(trainer, name, None), nn.Module):
                with contextlib.suppress(RuntimeError):  # Its logits are then plain operands.
                    stack.enter_context(chunking(other))
        yield blocks[0]
