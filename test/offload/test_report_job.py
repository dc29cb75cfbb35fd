"""What the report says of the whole job: what fits, its parts, second runs, and the next option."""

import pickle
import re
import types

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from budget_support import needs_replay
from integrations.test_transformers import make_trainer
from offload.test_report import row
from report_accuracy import least_limit, promise
from sim_device import llama, stacks
from torch_storage_ext.integrations import lightning as for_lightning
from torch_storage_ext.integrations.transformers import (
    MemoryBudgetCallback,
    chunked_loss,
    chunked_mlp,
)
from torch_storage_ext.offload import _advice, _limits
from weights.models import resident_bytes

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|trl|peft|datasets|torch|lightning)")
MIB = 1 << 20


def text(budget):
    return " ".join(str(budget.report()).split())


def train(budget, model, forward, steps=2, optimizer=None):
    for _ in range(steps):
        with budget:
            loss = forward()
        loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()
    return text(budget)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("name", "checkpointing", "chunks"),
    [
        ("qlora_fused", True, False),
        pytest.param("qlora_fused", False, False, marks=needs_replay),
        ("vocabulary", True, True),
    ],
)
def test_the_promised_length_fits_and_is_most_of_what_does(name, checkpointing, chunks):
    with llama.h100():
        stack = stacks.STACKS[name]("sim", layers=2)
        stack.set_checkpointing(checkpointing)
        job = lambda: stack, llama.budget, 4, chunks
        share, peak = promise(*job, least_limit(*job))
    assert share >= 0.7
    assert peak <= 1


def language_model(device="cpu"):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.to(device), torch.randint(512, (1, 256), device=device)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_mask_leaves_the_length_unknown_and_the_batch_known(is_packed):
    model, tokens = language_model()
    places = torch.arange(256)[None] % (64 if is_packed else 256)
    budget = tse.MemoryBudget(min_bytes=0)
    said = train(budget, model, lambda: model(tokens, labels=tokens, position_ids=places).loss)
    assert "Largest batch that fits about" in said
    assert ("Longest context that fits about" in said) != is_packed
    assert ("256, 256] may grow as its square" in said) == is_packed


@pytest.mark.sim
def test_each_option_leads_to_the_next_and_none_is_advised_twice():
    with llama.h100():
        stack = stacks.llama_8b_with_qlora("sim", layers=2)
        stack.set_checkpointing(True)
        budget, model, advised = llama.budget(), stack.model, []

        def forward():
            return stack.loss(stack.tokens())

        for wrap in (chunked_loss(model), chunked_mlp(model), budget.manage, None):
            advised.append(re.findall(r"(\w+)=True", train(budget, model, forward, steps=1)))
            if wrap == budget.manage:
                wrap(model)
            elif wrap:
                forward = wrap(forward)
    assert advised == [["chunk_loss"], ["chunk_mlp"], ["manage_model"], []]


def test_weights_gradients_and_state_have_rows_of_their_own(device):
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 512, bias=False))
    model.to(device)[0].requires_grad_(False)
    budget, optimizer = tse.MemoryBudget(), torch.optim.Adam(model.parameters())
    x = torch.ones(4, 1024, device=device)
    assert "weights and state" in train(budget, model, lambda: model(x).sum(), 1)
    assert row(budget.report(), "gradients")[0] == 2 * MIB
    budget.manage(model, optimizer)
    for state_bytes in (0, 4 * MIB):  # The first of these steps comes before any update.
        train(budget, model, lambda: model(x).sum(), 1, optimizer)
        report = pickle.loads(pickle.dumps(budget.report()))
        assert row(report, "weights")[0] == 6 * MIB
        assert row(report, "optimizer's state")[0] == state_bytes


def region(function, x, **options):
    return lambda: checkpoint(function, x * 2, **{"use_reentrant": False, **options}).sum()


def own_contexts():
    return torch.enable_grad(), torch.enable_grad()


@pytest.mark.parametrize(
    ("options", "settings", "expected"),
    [
        ({"use_reentrant": True}, {}, "it is reentrant. Pass use_reentrant=False"),
        ({}, {"recompute": False}, "because of recompute=False"),
        ({"context_fn": own_contexts}, {}, "a context_fn of its own"),
    ],
)
def test_it_says_why_regions_were_left_to_torch(options, settings, expected, device):
    x = torch.ones(256, 256, device=device, requires_grad=True)
    said = train(tse.MemoryBudget(**settings), nn.Module(), region(torch.sin, x, **options))
    assert expected in said
    assert "Every activation stayed" not in said


@pytest.mark.sim
def test_it_says_that_a_first_step_is_cautious():
    x = torch.ones(MIB // 4, device="sim", requires_grad=True)
    budget = tse.MemoryBudget(torch.accelerator.memory_allocated() + 40 * MIB)

    def forward():
        return sum(region(lambda h: h.cumsum(0).cumsum(0).sin(), x)() for _ in range(10))

    assert "A first step knows nothing" in train(budget, nn.Module(), forward, 1)
    assert "ran again" not in train(budget, nn.Module(), forward)


@pytest.mark.sim
def test_an_older_torch_is_told_to_turn_checkpointing_on(monkeypatch):
    with llama.h100(3):
        stack = stacks.STACKS["plain"]("sim", layers=2)
        train(budget := llama.budget(0), stack.model, lambda: stack.loss(stack.tokens(length=32)))
        monkeypatch.setattr(_advice, "torch", types.SimpleNamespace(__version__="2.12"))
        assert "Turn checkpointing on, or upgrade torch" in text(budget)


def test_it_says_why_the_default_limit_is_only_a_share(monkeypatch):
    x = torch.ones(256, 256, requires_grad=True)
    monkeypatch.setattr(_limits, "local_ranks", lambda: 3)
    for limit in (None, resident_bytes() + 200 * MIB):
        said = train(tse.MemoryBudget(limit), nn.Module(), lambda: x.sin().sum())
        assert ("as 3 processes that use this package" in said) == (limit is None)


def spike(*_):
    torch.ones(100 * MIB)


@pytest.mark.parametrize("where", ["the update", "evaluation"])
def test_a_trainer_warns_at_once_of_a_peak_between_its_steps(where, tmp_path):
    callback = MemoryBudgetCallback(resident_bytes() + 200 * MIB)
    trainer = make_trainer("Trainer", tmp_path, [callback], max_steps=1)
    if where == "evaluation":
        trainer.model.register_forward_hook(lambda m, *_: None if m.training else spike())
    else:
        trainer.create_optimizer().register_step_pre_hook(spike)
    with pytest.warns(RuntimeWarning, match=f"could not keep cpu .* in {where}"):
        _ = trainer.train(), trainer.evaluate(trainer.train_dataset)
    report = callback.budget.report()
    assert row(report, f"Peak in {where}")[0] > report.limit_bytes + 150 * MIB > report.peak_bytes
    assert f"The limit was passed in {where}" in text(callback.budget)
    assert str(report).count("the highest so far") == 2


def test_lightnings_report_has_the_update_and_the_evaluation():
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(256, 256)

        def training_step(self, batch):
            return self.layer(batch).sin().sum()

        validation_step = spike

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback, batches = (
        for_lightning.MemoryBudgetCallback(),
        torch.utils.data.DataLoader(torch.ones(8, 256), 4),
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True, callbacks=[callback])
    trainer.fit(Module(), batches, batches)
    report = callback.budget.report()
    assert row(report, "Peak in evaluation")[0] > row(report, "Peak in the update")[0] + 300 * MIB
    assert row(report, "optimizer's state")[0] == pytest.approx(2 * 257 * 256 * 4, rel=0.01)
