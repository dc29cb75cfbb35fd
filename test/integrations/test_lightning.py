"""`MemoryBudgetCallback` in Lightning's real trainer. The oracle is a run without it."""

import csv
import pickle
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torch_storage_ext as tse
from integrations.checks import (
    METRICS,
    assert_nothing_is_left,
    hooks_are_on,
    lean_budget,
    moved_bytes,
)
from offload_support import assert_identical, mlp
from torch_storage_ext.integrations.lightning import MemoryBudgetCallback

pytestmark = pytest.mark.filterwarnings("ignore:::(lightning|torch)")


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = mlp("cpu")
        self.validation_losses = []

    def loss(self, batch):
        return (self.net(batch) - batch).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        assert not hooks_are_on()
        self.validation_losses.append(self.loss(batch).item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


class WithLBFGS(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3)


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch):
        for half in batch.chunk(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(half))
            self.optimizers().step()


class CutsEpochsShort(Model):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


class SkipsTheFirstBatch(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx else None


def fit(model, folder, *callbacks, resume=None, **settings):
    settings = {
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **settings,
    }
    trainer = pl.Trainer(
        accelerator="cpu", default_root_dir=folder, callbacks=list(callbacks), **settings
    )
    batches = torch.randn(4, 32, 64, generator=torch.Generator().manual_seed(0))
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(model, loader, loader, ckpt_path=resume)
    return trainer


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        (Model, {"accumulate_grad_batches": 2, "val_check_interval": 1}),
        (Model, {"precision": "bf16-mixed", "gradient_clip_val": 0.1}),
        (Model, {"barebones": True}),
        (WithLBFGS, {}),
        (Manual, {}),
        (CutsEpochsShort, {}),
        (SkipsTheFirstBatch, {}),
    ],
)
def test_same_weights_as_without_it(model_class, settings, tmp_path):
    plain, model, budget = model_class(), model_class(), lean_budget(tmp_path)
    fit(plain, tmp_path, **settings)
    fit(model, tmp_path, MemoryBudgetCallback(budget), **settings)
    assert_identical(model.state_dict(), plain.state_dict())
    assert not torch.equal(model.net[0].weight, Model().net[0].weight)
    assert model.validation_losses == plain.validation_losses
    assert moved_bytes(budget) > 0
    assert_nothing_is_left(budget, model)


@pytest.mark.parametrize(
    "averaging",
    [
        lambda: pl.callbacks.WeightAveraging(),
        lambda: pl.callbacks.StochasticWeightAveraging(1e-2, swa_epoch_start=1, device="cpu"),
    ],
    ids=["each step", "each epoch"],
)
def test_same_averaged_weights(averaging, tmp_path):
    unaveraged, plain, model = Model(), Model(), Model()
    offloader = tse.ActivationOffloader(min_bytes=0, directory=tmp_path)
    fit(unaveraged, tmp_path)
    fit(plain, tmp_path, averaging())
    fit(model, tmp_path, averaging(), MemoryBudgetCallback(offloader))
    assert_identical(model.state_dict(), plain.state_dict())
    assert not torch.equal(model.net[0].weight, unaveraged.net[0].weight)
    assert offloader.stats.bytes_offloaded > 0


def test_resumed_run_ends_with_the_same_weights(tmp_path):
    plain, model, path = Model(), Model(), tmp_path / "first.ckpt"
    fit(plain, tmp_path)
    first = MemoryBudgetCallback(lean_budget(tmp_path))
    fit(Model(), tmp_path, first, max_epochs=1).save_checkpoint(path)
    assert b"torch_storage_ext" not in path.read_bytes()
    callback = pickle.loads(pickle.dumps(first))  # As strategies that spawn processes do.
    fit(model, tmp_path, callback, resume=path)
    assert_identical(model.state_dict(), plain.state_dict())
    assert moved_bytes(callback.budget) > 0


@pytest.fixture
def restoring_sigint():
    """Lightning ignores SIGINT for good once it has been interrupted."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("restoring_sigint")
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("error", "raised"), [(ValueError, ValueError), (KeyboardInterrupt, SystemExit)]
)
def test_error_in_a_step_leaves_nothing_behind(phase, error, raised, tmp_path):
    def fail(*args):
        assert hooks_are_on()
        raise error

    model, budget = Model(), lean_budget(tmp_path)
    layer = model.net[4]
    register = layer.register_forward_hook if phase == "forward" else layer.weight.register_hook
    with register(fail), pytest.raises(raised):
        fit(model, tmp_path, MemoryBudgetCallback(budget), num_sanity_val_steps=0)
    assert_nothing_is_left(budget, model)


def test_early_stop_leaves_nothing_behind(tmp_path):
    stop = pl.callbacks.LambdaCallback(
        on_after_backward=lambda trainer, module: setattr(trainer, "should_stop", True)
    )
    model, budget = Model(), lean_budget(tmp_path)
    assert fit(model, tmp_path, MemoryBudgetCallback(budget), stop).global_step == 1
    assert_nothing_is_left(budget, model)


def test_figures_reach_the_logger_at_its_own_pace(tmp_path):
    logger, budget = pl.loggers.CSVLogger(tmp_path), lean_budget(tmp_path)
    fit(Model(), tmp_path, MemoryBudgetCallback(budget), logger=logger, log_every_n_steps=2)
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["1", "3", "5", "7"]
    report = budget.report()
    assert report.offloaded_bytes + report.recomputed_bytes > 0
    for name in METRICS:  # Lightning logs in float32.
        assert float(rows[-1][f"memory/{name}"]) == pytest.approx(getattr(report, name), rel=1e-6)


@pytest.mark.parametrize(("limit", "runs_again"), [(None, False), (0, True)])
def test_checkpoint_wrapper_runs_again_only_under_a_tight_limit(limit, runs_again, tmp_path):
    model, callback = Model(), MemoryBudgetCallback(limit)
    model.net = nn.Sequential(checkpoint_wrapper(model.net))
    fit(model, tmp_path, callback)
    assert (callback.budget.report().recomputed_bytes > 0) == runs_again
