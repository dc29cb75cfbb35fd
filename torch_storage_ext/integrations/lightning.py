"""A memory budget for Lightning's `Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from torch_storage_ext.integrations._shared import BudgetCallback, refuse_sharding
from torch_storage_ext.offload._facts import EVALUATION, UPDATE

__all__ = ["MemoryBudgetCallback"]

_SHARDING_STRATEGIES = {"FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy"}


class MemoryBudgetCallback(BudgetCallback, Callback):
    """Runs each training batch within a memory budget, and logs its figures.

    >>> callback = MemoryBudgetCallback("20GiB")  # Trainer(callbacks=[callback])

    Args:
        budget: A limit, as `MemoryBudget` takes it, or a ready `MemoryBudget` or
            `ActivationOffloader`. None uses most of what the device can give.
        manage_model: Whether the limit covers frozen weights and the optimizer's state too, as
            after `MemoryBudget.manage`. Evaluation and generation then run within it as well.

    Attributes:
        budget: The `MemoryBudget` or `ActivationOffloader`, for its `report()` and `stats`.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._managing is None:
            return
        if _SHARDING_STRATEGIES & {base.__name__ for base in type(trainer.strategy).__mro__}:
            raise refuse_sharding()
        # The strategy is about to move the whole model, which may be larger than the card.
        self._managing.manage(pl_module, device=trainer.strategy.root_device)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._introduce(pl_module, trainer.optimizers)
        # The optimizers have been made, and a checkpoint's state has not been loaded yet.
        if self._managing is not None:
            for optimizer in trainer.optimizers:
                self._managing.manage(pl_module, optimizer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        self._begin_other_work(EVALUATION, pl_module)
        if self._managing is not None:
            self._close_block()
            self._new_block().open()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._managing is not None:
            self._close_block()
        self._end_other_work()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The block spans the whole batch, because LBFGS and manual optimization run several
        # forward and backward passes in one.
        self._close_block()
        self._new_block().open()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self._begin_other_work(UPDATE, pl_module)

    def on_before_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._end_other_work()  # LBFGS is about to run another step.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._close_block()
        self._end_other_work()
        if not trainer.barebones and (metrics := self._last_step_metrics()):
            pl_module.log_dict({name: float(value) for name, value in metrics.items()})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_block()  # A batch that cuts its epoch short has no on_train_batch_end.

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._other_work = None
        self._close_block()
