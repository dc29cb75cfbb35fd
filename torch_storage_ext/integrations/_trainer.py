"""How a callback gets at a transformers trainer.

Note [Reaching the trainer]
~~~~~~~~~~~~~~~~~~~~~~~~~~~
A callback's events are not enough for this job, for two reasons. No event follows an exception, so
a `with` block that one event opened would stay open on the thread for good. And `on_log` reaches a
user's callbacks only after the loggers have written.

So the callback wraps methods on the trainer object, and each wrapper opens and closes its own
blocks. If training fails between two steps, the wrappers stay on the trainer until it next trains.
That is harmless, because they hold no block open.

Events are not given the trainer, so the callback finds it on the call stack.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from torch_storage_ext.integrations._patching import replace


def calling_trainer(callback: TrainerCallback) -> Trainer:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
    raise RuntimeError(
        "MemoryBudgetCallback works only among the callbacks of a transformers.Trainer. In a loop "
        "of your own, put `with budget:` around the forward pass."
    )


def wrap(
    trainer: Trainer, name: str, around: Callable[..., Any], callback: TrainerCallback
) -> Callable[[], None]:
    """Has `around(method, ...)` called in place of a method, and returns what undoes that."""
    method = getattr(trainer, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if callback in trainer.callback_handler.callbacks:
            return around(method, *args, **kwargs)
        unwrap()  # The user has removed the callback.
        return method(*args, **kwargs)

    wrapper.callbacks = (*getattr(method, "callbacks", ()), callback)  # type: ignore[attr-defined]
    unwrap = replace(trainer, name, wrapper)
    return unwrap


def is_wrapped(trainer: Trainer, name: str, callback: TrainerCallback) -> bool:
    return callback in getattr(getattr(trainer, name), "callbacks", ())
