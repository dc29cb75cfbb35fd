"""`manage_model=True` in the real trainers. The oracle is a run with no callback."""

import sys
import types

import accelerate
import datasets
import lightning.pytorch as pl
import peft
import pytest
import torch
import transformers
import trl

import sim_device
import torch_storage_ext as tse
from integrations.checks import hooks_are_on
from integrations.test_transformers import WORDS, losses, make_tokenizer, make_trainer, texts
from offload_support import assert_identical
from torch_storage_ext import _C
from torch_storage_ext.integrations import lightning as for_lightning
from torch_storage_ext.integrations.transformers import MemoryBudgetCallback
from weights.models import Model, budget_of, ignores_misses, is_away, tokens_for, values

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the CPU's homes need Linux"),
    pytest.mark.filterwarnings("ignore:::(transformers|trl|peft|datasets|torch|lightning|bits)"),
    ignores_misses,
]


@pytest.fixture
def trainers_use(device, monkeypatch):
    """The libraries know nothing of the simulated device, and remember their first choice."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    if device == "sim":
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "sim:0")
        monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cpu")
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its kernels.
        yield device
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def load(folder, bits):
    """On the CPU, with adapters."""
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = {"quantization_config": nf4, "device_map": "cpu"} if bits == 4 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, use_kernels=False, **quantized
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, task_type="CAUSAL_LM"))


def fine_tune(model, device, folder, *callbacks, resume=None):
    arguments = trl.SFTConfig(
        str(folder),
        max_steps=2,
        per_device_train_batch_size=1,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=1,
        report_to=[],
        disable_tqdm=True,
        use_cpu=device == "cpu",
        bf16=False,
        dataloader_pin_memory=False,
    )
    data = datasets.Dataset.from_dict({"text": texts(4)[:2]})
    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=make_tokenizer(),
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.evaluate()
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    return trainer


@pytest.mark.parametrize("bits", [16, 4])
def test_the_whole_way_from_a_checkpoint_to_sft_and_on_to_resuming(trainers_use, bits, tmp_path):
    device, base = trainers_use, tmp_path / "base"
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        pad_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(base)
    for resume in (None, str(tmp_path / "plain" / "checkpoint-1")):
        plain = fine_tune(load(base, bits).to(device), device, tmp_path / "plain", resume=resume)
        expected = values(plain.model), losses(plain)[-1]
        del plain
        model, budget = load(base, bits), tse.MemoryBudget(0, min_bytes=8192, directory=tmp_path)
        callback = MemoryBudgetCallback(budget, manage_model=True)
        if bits == 16:  # The trainer does not move a 4-bit model, so the callback is enough.
            budget.manage(model, device=device)
        mlp = model.base_model.model.model.layers[1].mlp
        inside = []
        model.register_forward_hook(lambda *_, inside=inside: inside.append(hooks_are_on()))
        trainer = fine_tune(model, device, tmp_path / "managed", callback, resume=resume)
        assert_identical((values(model), losses(trainer)[-1]), expected)
        with budget:  # On some CPUs, bitsandbytes replaces its weights in an evaluation.
            assert _C.Weight.of(mlp.up_proj.weight).has_home()
        states = trainer.optimizer.state.values()
        assert bits == 4 or any(_C.Weight.of(state["exp_avg"]) for state in states)
        assert inside
        assert all(inside)
        assert not hooks_are_on()


@pytest.mark.sim
@pytest.mark.parametrize("bits", [16, 4])
def test_a_checkpoint_that_is_larger_than_the_card_gets_there(bits, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=512, num_hidden_layers=8
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = load(tmp_path, bits).requires_grad_(False)
    expected, budget = values(model), tse.MemoryBudget(min_bytes=1024)
    nbytes = sum(each.nbytes for each in expected.values())
    with sim_device.allocator_scale(16384), sim_device.capacity(nbytes // 4):
        budget.manage(model, device="sim").to("sim")  # The trainer moves it again.
    assert_identical(values(model), expected)
    assert 0.75 * nbytes < sim_device.counters().peak_pinned_bytes < 1.1 * nbytes


def test_a_callback_that_is_added_late_keeps_generation_inside_the_block(tmp_path):
    trainer = make_trainer("GRPO", tmp_path, [], lora=True, max_steps=1)
    inside = []
    trainer.reward_funcs = [
        lambda completion_ids, **_: [inside.append(hooks_are_on()) or 0.0 for _ in completion_ids]
    ]
    budget = tse.MemoryBudget(0, min_bytes=8192, directory=tmp_path)
    trainer.add_callback(MemoryBudgetCallback(budget, manage_model=True))
    trainer.train()
    assert inside
    assert all(inside)
    assert any(map(_C.Weight.of, trainer.model.parameters()))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = Model(layers=2), []
        self.net.places.requires_grad_()

    def training_step(self, batch):
        return self.net(batch)

    def validation_step(self, batch):
        self.seen.append((self.net(batch).item(), hooks_are_on()))

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def test_lightning_trains_validates_tests_and_predicts_within_the_budget(tmp_path):
    def run(*callbacks):
        module = Module()
        batches = torch.stack([tokens_for(module, seed) for seed in range(2)])
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=2, barebones=True, callbacks=[*callbacks]
        )
        trainer.fit(module, loader, loader)
        state = trainer.optimizers[0].state[module.net.places.weight]["exp_avg"]
        assert is_away(state) == bool(callbacks)
        trainer.test(module, loader, verbose=False)
        trainer.predict(module, loader, return_predictions=False)
        assert {inside for _, inside in module.seen} == {bool(callbacks)}
        assert (_C.Weight.of(module.net.head.weight) is not None) == bool(callbacks)
        return values(module), [loss for loss, _ in module.seen]

    callback = for_lightning.MemoryBudgetCallback(budget_of(directory=tmp_path), manage_model=True)
    assert_identical(run(callback), run())
    assert not hooks_are_on()


def test_what_cannot_be_managed_is_refused():
    with pytest.raises(ValueError, match="ActivationOffloader moves only activations"):
        MemoryBudgetCallback(tse.ActivationOffloader(), manage_model=True)
    with pytest.raises(TypeError, match="manage_model must be True or False"):
        for_lightning.MemoryBudgetCallback(manage_model="yes")
    sharded = types.SimpleNamespace(strategy=pl.strategies.FSDPStrategy())
    with pytest.raises(ValueError, match="FSDP or DeepSpeed"):
        for_lightning.MemoryBudgetCallback(manage_model=True).setup(sharded, Module(), "fit")
