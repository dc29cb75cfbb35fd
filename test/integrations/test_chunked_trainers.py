"""`chunk_loss=True` in trainers and on several ranks. The oracle is a run without it."""

import contextlib
import gc
import socket
import sys
import weakref

import pytest
import torch
import transformers
from torch.nn import functional

from integrations.checks import lean_budget
from integrations.language_models import LogitsWatch, assert_close
from integrations.test_transformers import (
    assert_trainer_is_as_it_was,
    losses,
    make_model,
    make_trainer,
    train,
)
from offload_support import assert_identical
from support import ROOT, run_python
from torch_storage_ext.integrations.transformers import MemoryBudgetCallback, chunked_loss

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|trl|peft|datasets|torch)")
TRL_HAS_TILES = sys.version_info >= (3, 11)  # Its last release for Python 3.10 has another loss.
needs_tiles = pytest.mark.skipif(not TRL_HAS_TILES, reason="chunk_loss refuses this TRL's loss")
# Adam would hide a gradient of the wrong size, and so would clipping.
SGD = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0, "max_steps": 2}


def chunking_callback(folder):
    return MemoryBudgetCallback(lean_budget(folder), chunk_loss=True)


def assert_nothing_is_patched(trainer, callback):
    assert_trainer_is_as_it_was(trainer, callback.budget)
    assert "compute_loss" not in vars(trainer)
    if TRL_HAS_TILES:
        from trl.kernels import ChunkedLogProbFunction

        assert "apply" not in vars(ChunkedLogProbFunction)


def own_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    total = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1)
    return total / num_items_in_batch


@pytest.mark.parametrize(
    ("kind", "settings", "tolerance"),
    [
        ("Trainer", {}, 1e-4),
        ("Trainer", {"bf16": True}, 2e-2),
        pytest.param("SFT", {}, 1e-4, marks=needs_tiles),
        pytest.param(
            "SFT",
            {"lora": True, "loss_type": "dft", "gradient_checkpointing": False},
            1e-4,
            marks=needs_tiles,
        ),
        pytest.param("DPO", {}, 1e-3, marks=needs_tiles),
        pytest.param("GRPO", {"eval_strategy": "no"}, 1e-3, marks=needs_tiles),
        pytest.param("RLOO", {"eval_strategy": "no", "beta": 0.0}, 1e-3, marks=needs_tiles),
        pytest.param("Distillation", {"eval_strategy": "no"}, 1e-3, marks=needs_tiles),
        *(
            pytest.param(kind, {}, 1e-3, marks=needs_tiles)
            for kind in ("KTO", "ORPO", "CPO", "GKD")
        ),
        ("Trainer", {"label_smoothing_factor": 0.1}, 1e-4),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
@pytest.mark.filterwarnings("ignore:You are importing from .trl.experimental")
def test_same_weights_through_accumulation_and_evaluation(kind, settings, tolerance, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, **SGD, **settings}
    plain, callback = train(kind, tmp_path, **settings), chunking_callback(tmp_path)
    trainer = train(kind, tmp_path, callback, **settings)
    assert_close(trainer.model.state_dict(), plain.model.state_dict(), tolerance)
    assert losses(trainer) == pytest.approx(losses(plain), rel=tolerance)
    for name in ("entropy", "mean_token_accuracy"):
        entries = [each.state.log_history[0].get(name, 0) for each in (trainer, plain)]
        assert entries[0] == pytest.approx(entries[1], rel=tolerance)
    assert_nothing_is_patched(trainer, callback)


def with_z_loss(outputs, labels, num_items_in_batch):
    z_loss = outputs.logits.logsumexp(-1).square().mean()
    return own_loss(outputs, labels, num_items_in_batch) + 0.1 * z_loss


@pytest.mark.parametrize("loss", [own_loss, with_z_loss])
def test_compute_loss_func_is_chunked_too(loss, tmp_path):
    weights = []
    for callbacks in ([], [chunking_callback(tmp_path)]):
        trainer = make_trainer("Trainer", tmp_path, callbacks, **SGD)
        trainer.compute_loss_func = loss
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert_close(*weights, 1e-4)


@pytest.mark.parametrize("kind", ["Trainer", pytest.param("SFT", marks=needs_tiles)])
def test_every_evaluation_is_chunked(kind, tmp_path):
    def evaluate(method, *args):
        with LogitsWatch(101) as watch:
            method(*args)
        return watch.most_tokens

    callback = chunking_callback(tmp_path)
    trainer = make_trainer(kind, tmp_path, [callback], max_steps=1, words=101)
    assert evaluate(trainer.evaluate) <= 8
    trainer.train()
    assert evaluate(trainer.evaluate) <= 8
    trainer.compute_metrics = lambda result: {}
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
    assert evaluate(trainer.predict, trainer.eval_dataset) <= 8
    trainer.remove_callback(callback)
    assert evaluate(trainer.evaluate) >= 8 * 32
    assert "prediction_step" not in vars(trainer)


def test_callback_keeps_no_trainer_alive(tmp_path):
    callback = chunking_callback(tmp_path)
    trainer = weakref.ref(train("Trainer", tmp_path, callback, max_steps=1))
    gc.collect()
    assert trainer() is None


def test_resumed_run_under_another_limit_has_the_same_bits(tmp_path):
    whole = train(
        "Trainer", tmp_path, chunking_callback(tmp_path), save_strategy="steps", save_steps=2
    )
    roomy = MemoryBudgetCallback(chunk_loss=True)
    resumed = train("Trainer", tmp_path, roomy, resume=str(tmp_path / "checkpoint-2"))
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize(
    ("kind", "chunk_loss"), [("Trainer", False), pytest.param("DPO", True, marks=needs_tiles)]
)
def test_mlp_is_chunked_in_training_and_evaluation(kind, chunk_loss, tmp_path):
    settings = {**SGD, "per_device_train_batch_size": 8, "gradient_checkpointing": True}
    plain = train(kind, tmp_path, words=101, **settings)
    expected = plain.evaluate()
    callback = MemoryBudgetCallback(lean_budget(tmp_path), chunk_loss=chunk_loss, chunk_mlp=True)
    trainer = make_trainer(kind, tmp_path, [callback], words=101, **settings)
    with LogitsWatch(trainer.model.config.intermediate_size) as watch:
        trainer.train()
        evaluated = trainer.evaluate()
    assert 0 < watch.most_tokens <= trainer.model.config.hidden_size
    assert evaluated["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert_close(trainer.model.state_dict(), plain.model.state_dict(), 1e-3)
    assert_nothing_is_patched(trainer, callback)
    assert not any("forward" in vars(each.mlp) for each in trainer.model.model.layers)


def test_metrics_get_the_right_logits(tmp_path):
    seen = []
    for callbacks in ([], [chunking_callback(tmp_path)]):
        trainer = make_trainer("Trainer", tmp_path, callbacks, eval_strategy="epoch", **SGD)
        trainer.compute_metrics = lambda result: seen.append(result.predictions) or {}
        trainer.train()
    assert seen[1] == pytest.approx(seen[0], abs=1e-5)


@needs_tiles
@pytest.mark.parametrize(
    ("kind", "settings"), [("SFT", {}), ("Distillation", {}), ("GRPO", {"num_iterations": 2})]
)
def test_trls_tiles_shrink(kind, settings, tmp_path):
    widest = []
    for callback in (MemoryBudgetCallback(), chunking_callback(tmp_path)):
        trainer = make_trainer(kind, tmp_path, [callback], max_steps=1, words=101, **settings)
        with LogitsWatch(101) as watch:
            trainer.train()
        widest.append(watch.most_tokens)
    assert widest[0] > 4 >= widest[1]  # Generation computes one token of each of four sequences.


@needs_tiles
def test_trls_kernel_is_not_given_lazy_logits(monkeypatch):
    from trl.trainer import utils

    monkeypatch.setattr(utils, "_supports_trl_loss_kernel", lambda *_: True)  # As on a GPU.
    model = make_model()
    with chunked_loss(model):
        logits = model(torch.ones(2, 32, dtype=torch.long)).logits
        assert not utils._supports_trl_loss_kernel(logits)
        assert utils._supports_trl_loss_kernel(torch.ones(2, 32))


@needs_tiles
def test_report_names_trls_default_loss_and_the_flag_then_lowers_the_peak(tmp_path):
    reports = []
    for chunk_loss in (False, True):
        callback = MemoryBudgetCallback(lean_budget(tmp_path), chunk_loss=chunk_loss)
        trainer = make_trainer(
            "SFT", tmp_path, [callback], max_steps=2, lora=True, per_device_train_batch_size=8
        )
        trainer.model.resize_token_embeddings(32_000, mean_resizing=False)
        trainer.train()
        reports.append(callback.budget.report())
    assert ["chunk_loss=True" in str(report) for report in reports] == [True, False]
    assert reports[0].peak_bytes - reports[1].peak_bytes > 100 << 20  # A tile takes about 250 MiB.


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("torch_compile", True, "torch_compile=True"),
        ("_n_gpu", 2, "DataParallel"),
    ],
)
def test_setting_that_cannot_be_served_is_refused_at_once(name, value, cause, tmp_path):
    callback = chunking_callback(tmp_path)
    trainer = make_trainer("Trainer", tmp_path, [callback])
    setattr(trainer.args, name, value)
    with pytest.raises(ValueError, match=f"chunk_loss=True cannot be used with {cause}"):
        trainer.train()
    assert_nothing_is_patched(trainer, callback)


@pytest.mark.parametrize("first", [own_loss, lambda *_, **__: 0])
def test_loss_that_reads_all_the_logits_is_refused_before_any_gradient(first, tmp_path):
    callback = chunking_callback(tmp_path)
    trainer = make_trainer("Trainer", tmp_path, [callback])
    trainer.compute_loss_func = lambda outputs, *args, **kwargs: (
        first(outputs, *args, **kwargs) + outputs.logits.logsumexp(1).mean()
    )
    with pytest.raises(RuntimeError, match="`logsumexp` needs all the logits"):
        trainer.train()
    assert all(each.grad is None for each in trainer.model.parameters())
    assert_nothing_is_patched(trainer, callback)


def test_trainer_that_never_calls_compute_loss_is_refused(tmp_path):
    trainer = make_trainer("Trainer", tmp_path, [chunking_callback(tmp_path)])
    trainer.training_step = lambda model, inputs, count: model(**inputs).loss.detach()
    with pytest.raises(RuntimeError, match="does not call its compute_loss"):
        trainer.train()


@pytest.mark.parametrize("name", ["chunk_loss", "chunk_mlp"])
def test_flag_must_be_a_bool(name):
    with pytest.raises(TypeError, match=name):
        MemoryBudgetCallback(**{name: 128})


def test_ranks_with_different_chunks_get_plain_gradients(tmp_path):
    process = run_python(
        *(ROOT / "test" / "integrations" / "chunked_ranks.py", tmp_path),
        env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"},
    )
    assert process.stdout.count(": same") == (18 if torch.__version__ >= "2.7" else 6)


class TestSettingsThatLimitTheBudget:
    def lines(self, caplog, trainer):
        trainer.train()
        return [each.message for each in caplog.records if "torch_storage_ext" in each.name]

    def test_none(self, caplog, tmp_path):
        callbacks = [MemoryBudgetCallback(lean_budget(tmp_path))]
        assert not self.lines(caplog, make_trainer("SFT", tmp_path, callbacks, max_steps=1))

    def test_torch_compile(self, caplog, tmp_path):
        trainer = make_trainer("Trainer", tmp_path, [MemoryBudgetCallback()])
        trainer.args.torch_compile = True  # Too late to compile anything, which would be slow.
        (line,) = self.lines(caplog, trainer)
        assert line.startswith("With torch_compile=True")

    @pytest.mark.parametrize("is_set_on_the_model", [False, True])
    def test_checkpointings_own_offload(self, is_set_on_the_model, caplog, monkeypatch, tmp_path):
        if not hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable"):
            pytest.skip("this transformers cannot offload a checkpoint's inputs")
        monkeypatch.setattr(  # It would pin memory, which needs an accelerator.
            transformers.modeling_utils, "save_on_cpu", lambda **_: contextlib.nullcontext()
        )
        settings = {
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"offload": True},
        }
        callbacks = [MemoryBudgetCallback(lean_budget(tmp_path))]
        trainer = make_trainer(
            "Trainer", tmp_path, callbacks, **({} if is_set_on_the_model else settings)
        )
        if is_set_on_the_model:
            trainer.model.activation_checkpointing_enable(offload=True)
        (line,) = self.lines(caplog, trainer)
        assert line.startswith("With checkpointing's offload=True")
