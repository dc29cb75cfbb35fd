"""What `chunk_loss` and `chunk_mlp` do to a trainer. See Note [Reaching the trainer]."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, cast

from torch import nn
from transformers import Trainer, TrainerCallback

from torch_storage_ext.integrations._loss.block import ChunkedModel, cannot_chunk, chunking
from torch_storage_ext.integrations._loss.tiles import only_sized_tiles
from torch_storage_ext.integrations._mlp.block import chunking_mlps
from torch_storage_ext.integrations._settings import refuse_unchunkable_settings
from torch_storage_ext.integrations._trainer import wrap


class TrainerChunks:
    """The part of a callback that chunks."""

    def __init__(self, *, chunks_loss: bool, chunks_mlp: bool) -> None:
        self.chunks_loss, self.chunks_mlp = chunks_loss, chunks_mlp
        self.is_on = chunks_loss or chunks_mlp
        self._has_chunked_loss = False

    @contextlib.contextmanager
    def in_evaluation(self, trainer: Trainer, model: nn.Module) -> Iterator[None]:
        losses = _chunked_losses(trainer, model) if self.chunks_loss else nullcontext()
        with self._mlps(trainer), losses:
            yield

    def wrap_training(self, trainer: Trainer, callback: TrainerCallback, undo: ExitStack) -> None:
        refuse_unchunkable_settings(trainer.args, "chunk_loss" if self.chunks_loss else "chunk_mlp")
        self._has_chunked_loss = False
        around = functools.partial(self._train, trainer)
        undo.callback(wrap(trainer, "training_step", around, callback))
        if self.chunks_loss:
            around = functools.partial(self._compute_loss, trainer)
            undo.callback(wrap(trainer, "compute_loss", around, callback))

    def check_step(self, model: nn.Module) -> None:
        if self.chunks_loss and not self._has_chunked_loss:
            raise cannot_chunk(model, "this trainer does not call its compute_loss method")

    def _train(self, trainer: Trainer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # GRPO scores what it has generated before it computes the loss.
        with self._mlps(trainer), only_sized_tiles() if self.chunks_loss else nullcontext():
            return step(*args, **kwargs)

    def _mlps(self, trainer: Trainer) -> AbstractContextManager[None]:
        if not self.chunks_mlp:
            return nullcontext()
        return chunking_mlps(cast(nn.Module, trainer.model), *_other_models(trainer))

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
def _chunked_losses(trainer: Trainer, model: nn.Module) -> Iterator[ChunkedModel]:
    with chunking(model) as blocks, ExitStack() as stack:
        for other in _other_models(trainer):
            with contextlib.suppress(RuntimeError):  # Its logits are then plain operands.
                stack.enter_context(chunking(other))
        yield blocks[0]


def _other_models(trainer: Trainer) -> list[nn.Module]:
    """Those that TRL's trainers compare the model with."""
    found = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    found += getattr(trainer, "teacher_models", {}).values()
    return [each for each in found if isinstance(each, nn.Module)]
