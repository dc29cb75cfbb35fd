"""A memory budget for Lightning's `Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from torch_storage_ext.integrations._shared import BudgetCallback

__all__ = ["MemoryBudgetCallback"]


class MemoryBudgetCallback(BudgetCallback, Callback):
    """Runs each training batch within a memory budget, and logs its figures.

    >>> callback = MemoryBudgetCallback("20GiB")  # Trainer(callbacks=[callback])

    Args:
        budget: A limit, as `MemoryBudget` takes it, or a ready `MemoryBudget` or
            `ActivationOffloader`. None uses most of what the device can give.

    Attributes:
        budget: The `MemoryBudget` or `ActivationOffloader`, for its `report()` and `stats`.
    """

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The block spans the whole batch, because LBFGS and manual optimization run several
        # forward and backward passes in one.
        self._close_block()
        self._new_block().open()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._close_block()
        if not trainer.barebones and (metrics := self._last_step_metrics()):
            pl_module.log_dict({name: float(value) for name, value in metrics.items()})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_block()  # A batch that cuts its epoch short has no on_train_batch_end.

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close_block()
