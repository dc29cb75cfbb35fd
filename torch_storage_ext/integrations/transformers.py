"""A memory budget for transformers' `Trainer`, and for the trainers built on it, such as TRL's.

While training lasts, the callback wraps three of the trainer's methods, as Note [Reaching the
trainer] explains. `training_step` runs inside the budget's block, `_prepare_inputs` steps out of
that block, and `log` adds the figures. `prediction_step` is measured while the trainer has the
callback.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, cast

from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from torch_storage_ext.integrations._loss.block import chunking
from torch_storage_ext.integrations._mlp.block import chunking_mlps
from torch_storage_ext.integrations._settings import explain_settings
from torch_storage_ext.integrations._shared import BudgetCallback, BudgetOrLimit, logger
from torch_storage_ext.integrations._trainer import calling_trainer, is_wrapped, wrap
from torch_storage_ext.integrations._trainer_chunks import TrainerChunks
from torch_storage_ext.integrations._trainer_weights import manage_trainer
from torch_storage_ext.offload._arguments import flag
from torch_storage_ext.offload._facts import EVALUATION, UPDATE

__all__ = ["MemoryBudgetCallback", "chunked_loss", "chunked_mlp"]


@contextmanager
def chunked_loss(model: nn.Module) -> Iterator[None]:
    """A block in which a language model runs its output head and its loss a few tokens at a time.

    >>> import transformers
    >>> from torch_storage_ext import MemoryBudget
    >>> config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=1)
    >>> model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1000, (2, 64))
    >>> budget = MemoryBudget()
    >>> with budget, chunked_loss(model):
    ...     loss = model(tokens, labels=tokens).loss
    >>> loss.backward()

    The loss and the gradients are the model's own, up to rounding. The size of a chunk follows from
    the shapes alone. Other work on the logits that goes token by token is chunked too, and they are
    computed in full only for code that needs them all. After the block, the model is as it was.

    Args:
        model: A transformers model with a linear output head, or a wrapper of one, such as PEFT's
            or `DistributedDataParallel`.

    Raises:
        RuntimeError: If the model's loss cannot be chunked. The message says why.
    """
    with chunking(model):
        yield


@contextmanager
def chunked_mlp(model: nn.Module) -> Iterator[None]:
    """A block in which each layer's MLP runs a few tokens at a time, each chunk as a region.

    >>> import transformers
    >>> from torch_storage_ext import MemoryBudget
    >>> config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=1)
    >>> model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1000, (2, 128))
    >>> budget = MemoryBudget()
    >>> with budget, chunked_loss(model), chunked_mlp(model):
    ...     loss = model(tokens, labels=tokens).loss
    >>> loss.backward()

    The results are the model's own up to rounding, though dropout draws other masks. The size of a
    chunk follows from the shapes alone, and a short batch is one chunk and unchanged. A module that
    does not work token by token is left as it is, with a `RuntimeWarning` that says why. After the
    block, the model is as it was.

    Args:
        model: A transformers model, or a wrapper of one, such as PEFT's or
            `DistributedDataParallel`.
    """
    with chunking_mlps(model):
        yield


class MemoryBudgetCallback(BudgetCallback, TrainerCallback):
    """Runs each training step within a memory budget, and adds its figures to the trainer's logs.

    >>> callback = MemoryBudgetCallback("20GiB")  # Trainer(..., callbacks=[callback])

    Args:
        budget: A limit, as `MemoryBudget` takes it, or a ready `MemoryBudget` or
            `ActivationOffloader`. None uses most of what the device can give.
        chunk_loss: Whether the output head and the loss run a few tokens at a time, as in
            `chunked_loss`, in training and in evaluation. It changes rounding.
        chunk_mlp: The same for each layer's MLP, as in `chunked_mlp`.
        manage_model: Whether the limit covers frozen weights and the optimizer's state too, as
            after `MemoryBudget.manage`. Evaluation and generation then run within it as well.

    Attributes:
        budget: The `MemoryBudget` or `ActivationOffloader`, for its `report()` and `stats`.
    """

    def __init__(
        self,
        budget: BudgetOrLimit = None,
        *,
        chunk_loss: bool = False,
        chunk_mlp: bool = False,
        manage_model: bool = False,
    ) -> None:
        super().__init__(budget, manage_model=manage_model)
        self._chunks = TrainerChunks(
            chunks_loss=flag("chunk_loss", chunk_loss), chunks_mlp=flag("chunk_mlp", chunk_mlp)
        )
        self._wrappers = ExitStack()  # Closing it restores the trainer's methods.
        self._has_run_a_step = False
        self._thread_in_block: int | None = None

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = calling_trainer(self)
        self._wrap_evaluation(trainer)
        if self._managing is not None:
            manage_trainer(trainer, self._managing, self)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._wrappers.close()  # The last run may have failed between two steps.
        if getattr(args, "activation_offloading", False):
            raise ValueError(
                "MemoryBudgetCallback cannot be used with activation_offloading=True, because "
                "TRL's own offloader would hide every activation from it. Turn that setting off."
            )
        if args.n_gpu > 1:
            logger.warning(
                "MemoryBudgetCallback has no effect on the replicas of DataParallel, which run on "
                "threads of their own. Start one process for each GPU, as torchrun does."
            )
        trainer = calling_trainer(self)
        self._wrap_evaluation(trainer)  # The callback may have been added late.
        self._introduce(cast(nn.Module, trainer.model), [trainer.optimizer])
        if self._chunks.is_on:
            self._chunks.wrap_training(trainer, self, self._wrappers)
        if state.is_world_process_zero:
            explain_settings(trainer.args, trainer.model)
        self._has_run_a_step = False
        self._wrap(trainer, "training_step", self._training_step)
        if self._managing is None:
            self._wrap(trainer, "_prepare_inputs", self._prepare_inputs)
        else:  # What a trainer generates needs the block.
            manage_trainer(trainer, self._managing, self)
        self._wrap(trainer, "log", self._log)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._begin_other_work(UPDATE, kwargs["model"])

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._end_other_work()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._has_run_a_step:
            raise RuntimeError(
                "MemoryBudgetCallback has had no effect, because this trainer does not call its "
                "training_step method. Put `with budget:` around its forward pass instead."
            )
        self._chunks.check_step(kwargs["model"])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._wrappers.close()

    def _wrap_evaluation(self, trainer: Trainer) -> None:
        """No event comes before an evaluation, so this lasts while the trainer has the callback."""
        if not is_wrapped(trainer, "prediction_step", self):
            wrap(trainer, "prediction_step", functools.partial(self._predict, trainer), self)

    def _predict(
        self,
        trainer: Trainer,
        step: Callable[..., Any],
        model: nn.Module,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._begin_other_work(EVALUATION, model)
        try:
            with self._managing or nullcontext(), self._chunks.in_evaluation(trainer, model):
                result = step(model, *args, **kwargs)
            self._end_other_work()
            return result
        finally:
            self._other_work = None

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_run_a_step = True
        try:
            self._thread_in_block = threading.get_ident()
            with self._new_block():
                return training_step(*args, **kwargs)
        except BaseException:
            self._wrappers.close()  # There will be no on_train_end.
            raise
        finally:
            self._block = None

    def _prepare_inputs(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Leaves the block. Trainers like GRPO generate here, and it would slow each small op."""
        block = self._block
        if block is None or self._thread_in_block != threading.get_ident():
            return prepare(*args, **kwargs)
        self._close_block()
        try:
            return prepare(*args, **kwargs)
        finally:
            self._block = block
            block.open()

    def _log(
        self, write: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if "loss" in logs:  # Evaluation's logs and the final summary have other keys.
            logs.update(self._last_step_metrics())
        write(logs, *args, **kwargs)

    def _wrap(self, trainer: Trainer, name: str, around: Callable[..., Any]) -> None:
        self._wrappers.callback(wrap(trainer, name, around, self))
