"""A memory budget for transformers' `Trainer`, and for the trainers built on it, such as TRL's.

Note [Reaching the trainer]
~~~~~~~~~~~~~~~~~~~~~~~~~~~
A callback's events are not enough for this job, for two reasons. No event follows an exception, so
a `with` block that one event opened would stay open on the thread for good. And `on_log` reaches a
user's callbacks only after the loggers have written.

So while training lasts, the callback wraps three methods on the trainer object. `training_step`
runs inside the budget's block, `_prepare_inputs` steps out of that block, and `log` adds the
figures. With `chunk_loss`, a fourth runs `compute_loss` inside `chunked_loss`, which has hooks on
the model for that long. If training fails between two steps, the wrappers stay on the trainer until
it next trains. That is harmless, because they hold no block open.

Events are not given the trainer, so the callback finds it on the call stack of `on_train_begin`.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from torch_storage_ext.integrations._loss.block import cannot_chunk, chunking
from torch_storage_ext.integrations._settings import explain_settings, refuse_unchunkable_settings
from torch_storage_ext.integrations._shared import BudgetCallback, BudgetOrLimit, logger
from torch_storage_ext.offload._arguments import flag

__all__ = ["MemoryBudgetCallback", "chunked_loss"]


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
    the shapes alone. The logits are computed in full only if some code reads them. After the block,
    the model is as it was.

    Args:
        model: A transformers model with a linear output head, or a wrapper of one, such as PEFT's
            or `DistributedDataParallel`.

    Raises:
        RuntimeError: If the model's loss cannot be chunked. The message says why.
    """
    with chunking(model):
        yield


class MemoryBudgetCallback(BudgetCallback, TrainerCallback):
    """Runs each training step within a memory budget, and adds its figures to the trainer's logs.

    >>> callback = MemoryBudgetCallback("20GiB")  # Trainer(..., callbacks=[callback])

    Args:
        budget: A limit, as `MemoryBudget` takes it, or a ready `MemoryBudget` or
            `ActivationOffloader`. None uses most of what the device can give.
        chunk_loss: Whether the output head and the loss run a few tokens at a time, as in
            `chunked_loss`. It changes rounding.

    Attributes:
        budget: The `MemoryBudget` or `ActivationOffloader`, for its `report()` and `stats`.
    """

    def __init__(self, budget: BudgetOrLimit = None, *, chunk_loss: bool = False) -> None:
        super().__init__(budget)
        self._chunks_loss = flag("chunk_loss", chunk_loss)
        self._has_chunked = False
        self._wrappers = ExitStack()  # Closing it restores the trainer's methods.
        self._has_run_a_step = False
        self._thread_in_block: int | None = None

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
        trainer = _calling_trainer(self)
        if self._chunks_loss:
            refuse_unchunkable_settings(args)
            self._wrap(trainer, "compute_loss", self._compute_loss)
        if state.is_world_process_zero:
            explain_settings(trainer.args, trainer.model)
        self._has_run_a_step = self._has_chunked = False
        self._wrap(trainer, "training_step", self._training_step)
        self._wrap(trainer, "_prepare_inputs", self._prepare_inputs)
        self._wrap(trainer, "log", self._log)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._has_run_a_step:
            raise RuntimeError(
                "MemoryBudgetCallback has had no effect, because this trainer does not call its "
                "training_step method. Put `with budget:` around its forward pass instead."
            )
        if self._chunks_loss and not self._has_chunked:
            raise cannot_chunk(
                kwargs["model"], "this trainer does not call its compute_loss method"
            )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._wrappers.close()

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

    def _compute_loss(
        self, compute_loss: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        with chunking(model) as blocks:
            result = compute_loss(model, *args, **kwargs)
            # The trainer may have computed the loss itself, from the model's logits.
            blocks[0].require_chunked_loss()
        self._has_chunked = True
        return result

    def _log(
        self, write: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        if "loss" in logs:  # Evaluation's logs and the final summary have other keys.
            logs.update(self._last_step_metrics())
        write(logs, *args, **kwargs)

    def _wrap(self, trainer: Trainer, name: str, around: Callable[..., Any]) -> None:
        """See Note [Reaching the trainer]."""
        method, was_patched = getattr(trainer, name), name in vars(trainer)

        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self in trainer.callback_handler.callbacks:
                return around(method, *args, **kwargs)
            self._wrappers.close()  # The user has removed this callback.
            return method(*args, **kwargs)

        def unwrap() -> None:
            if vars(trainer).get(name) is not wrapper:
                return  # Other code has wrapped our wrapper, and must keep working.
            if was_patched:
                setattr(trainer, name, method)
            else:
                delattr(trainer, name)

        setattr(trainer, name, wrapper)
        self._wrappers.callback(unwrap)


def _calling_trainer(callback: TrainerCallback) -> Trainer:
    """See Note [Reaching the trainer]."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
    raise RuntimeError(
        "MemoryBudgetCallback works only among the callbacks of a transformers.Trainer. In a loop "
        "of your own, put `with budget:` around the forward pass."
    )
