"""`MemoryBudgetCallback` in transformers' and TRL's trainers. The oracle is a run without it."""

import copy
import importlib
import pickle
import types

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from transformers import Trainer, TrainerCallback

from integrations.checks import (
    METRICS,
    assert_nothing_is_left,
    hooks_are_on,
    lean_budget,
    moved_bytes,
)
from offload_support import assert_identical
from support import run_code
from torch_storage_ext.compat.trl import get_act_offloading_ctx_manager
from torch_storage_ext.integrations.transformers import MemoryBudgetCallback

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|trl|peft|datasets|torch)")
WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(62))]


def make_tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template="{% for each in messages %}{{ each.content }}{% endfor %}",
    )


def make_model(seed=0, words=None):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=words or len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def tokens(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, len(WORDS), (8, length), generator=generator).tolist()


def texts(length, seed=0):
    return ["".join(f"{WORDS[token]} " for token in row) for row in tokens(length, seed)]


def reward(completion_ids, **kwargs):
    assert not hooks_are_on()  # Generating and scoring would only be slower inside the block.
    return [float(sum(ids)) for ids in completion_ids]


def said(role, text):
    return {"role": role, "content": text}


def trl_trainer(kind, settings):
    is_stable = kind not in ("ORPO", "CPO", "GKD")
    home = trl if is_stable else importlib.import_module(f"trl.experimental.{kind.lower()}")
    return getattr(home, f"{kind}Trainer"), getattr(home, f"{kind}Config")(**settings)


def make_trainer(kind, folder, callbacks, *, lora=False, words=None, **settings):
    settings = {
        "output_dir": str(folder),
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        **settings,
    }
    model, extra = make_model(words=words), {}
    if lora:
        extra["peft_config"] = peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM")
    if kind == "Trainer":
        cls, arguments = Trainer, transformers.TrainingArguments(**settings)
        columns = {"input_ids": tokens(32), "labels": tokens(32)}
    elif kind == "SFT":
        cls, arguments = trl.SFTTrainer, trl.SFTConfig(**settings)
        columns = {"text": texts(32)}
    elif kind in ("DPO", "ORPO", "CPO"):
        cls, arguments = trl_trainer(kind, settings)
        columns = {"prompt": texts(8), "chosen": texts(16, 1), "rejected": texts(16, 2)}
    elif kind == "KTO":
        cls, arguments = trl_trainer(kind, settings)
        columns = {"prompt": texts(8), "completion": texts(16, 1), "label": [True, False] * 4}
    elif kind == "GKD":
        cls, arguments = trl_trainer(kind, {"lmbda": 0.0, **settings})
        turns = zip(texts(8), texts(16, 1), strict=True)
        columns = {"messages": [[said("user", a), said("assistant", b)] for a, b in turns]}
    else:
        settings["max_completion_length"] = 4
        if kind != "Distillation":
            settings["num_generations"], extra["reward_funcs"] = 2, reward
        cls, arguments = trl_trainer(kind, settings)
        columns = {"prompt": texts(16)}
    if kind in ("DPO", "KTO"):
        extra["ref_model"] = make_model(words=words)
    elif kind in ("GKD", "Distillation"):
        extra["teacher_model"] = make_model(seed=1, words=words)
    data = datasets.Dataset.from_dict(columns)
    return cls(
        model=model,
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=make_tokenizer(),
        callbacks=callbacks,
        **extra,
    )


def train(kind, folder, *callbacks, resume=None, **settings):
    trainer = make_trainer(kind, folder, list(callbacks), **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def losses(trainer):
    history = trainer.state.log_history
    return [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]


def assert_trainer_is_as_it_was(trainer, budget):
    assert_nothing_is_left(budget, trainer.model)
    assert not {"training_step", "_prepare_inputs", "log"} & vars(trainer).keys()


class At(TrainerCallback):
    """Calls `action(state, control, **kwargs)` at one event."""

    def __init__(self, event, action):
        setattr(self, event, lambda args, *rest, **kwargs: action(*rest, **kwargs))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Trainer", {}),
        ("SFT", {}),  # TRL checkpoints by default.
        ("SFT", {"lora": True, "bf16": True, "gradient_checkpointing": False}),
        ("DPO", {"gradient_checkpointing": False}),
        ("GRPO", {"gradient_checkpointing": False}),
    ],
    ids=["Trainer", "SFT", "SFT-LoRA-autocast", "DPO", "GRPO"],
)
def test_same_weights_through_accumulation_evaluation_and_generation(kind, settings, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, **settings}
    plain = train(kind, tmp_path, **settings)
    budget = lean_budget(tmp_path)
    trainer = train(kind, tmp_path, MemoryBudgetCallback(budget), **settings)
    assert_identical(trainer.model.state_dict(), plain.model.state_dict())
    assert losses(trainer) == losses(plain)
    assert all(entry.get("grad_norm", 1) > 0 for entry in trainer.state.log_history)
    assert moved_bytes(budget) > 0
    assert_trainer_is_as_it_was(trainer, budget)


@pytest.fixture(scope="module")
def plain_weights(tmp_path_factory):
    return train("Trainer", tmp_path_factory.mktemp("plain")).model.state_dict()


@pytest.mark.parametrize("limit", [None, "100%"])
def test_limit_with_room_to_spare_gives_the_same_weights(limit, plain_weights, tmp_path):
    callback = MemoryBudgetCallback(limit)
    assert_identical(train("Trainer", tmp_path, callback).model.state_dict(), plain_weights)
    report = callback.budget.report()
    assert report.kept_bytes > 0 == report.offloaded_bytes + report.recomputed_bytes


def test_compat_offloader_spares_the_head_and_leaves_no_hook(plain_weights, tmp_path):
    trainer = make_trainer("Trainer", tmp_path, [])
    offloader = get_act_offloading_ctx_manager(trainer.model, directory=tmp_path)
    trainer.add_callback(MemoryBudgetCallback(offloader))
    trainer.train()
    assert_identical(trainer.model.state_dict(), plain_weights)
    assert offloader.stats.bytes_offloaded > 0
    assert offloader.stats.bytes_kept["paused"] > 0
    assert_trainer_is_as_it_was(trainer, offloader)


def test_compat_offloader_works_in_the_place_of_trls_own(tmp_path):
    plain = train("SFT", tmp_path)
    trainer = make_trainer("SFT", tmp_path, [])
    offloader = get_act_offloading_ctx_manager(trainer.model, directory=tmp_path)
    trainer.maybe_activation_offload_context = offloader
    trainer.train()
    assert_identical(trainer.model.state_dict(), plain.model.state_dict())
    assert offloader.stats.bytes_offloaded > 0


def test_resumed_run_ends_with_the_same_weights(plain_weights, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    first = MemoryBudgetCallback(lean_budget(tmp_path))
    train("Trainer", tmp_path, first, **saving)
    checkpoint = tmp_path / "checkpoint-1"
    assert not [file for file in checkpoint.iterdir() if b"torch_storage_ext" in file.read_bytes()]
    callback = pickle.loads(pickle.dumps(first))
    trainer = train("Trainer", tmp_path, callback, resume=str(checkpoint))
    assert_identical(trainer.model.state_dict(), plain_weights)
    assert 0 < moved_bytes(callback.budget) < moved_bytes(first.budget)


def test_model_can_be_copied_and_averaged_during_training(tmp_path):
    def averaged(*callbacks):
        copies = []
        keep = At("on_step_end", lambda *_, model, **__: copies.append(copy.deepcopy(model)))
        train("Trainer", tmp_path, *callbacks, keep)
        average = torch.optim.swa_utils.AveragedModel(copies[0])
        for each in copies:
            average.update_parameters(each)
        assert b"torch_storage_ext" not in pickle.dumps(copies)
        return average.state_dict()

    assert_identical(averaged(MemoryBudgetCallback(lean_budget(tmp_path))), averaged())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_error_in_a_step_leaves_nothing_behind(phase, error, plain_weights, tmp_path):
    def fail(*args):
        assert hooks_are_on()
        raise error

    budget = lean_budget(tmp_path)
    trainer = make_trainer("Trainer", tmp_path, [MemoryBudgetCallback(budget)])
    layer = trainer.model.model.layers[1].mlp.up_proj
    register = layer.register_forward_hook if phase == "forward" else layer.weight.register_hook
    with register(fail), pytest.raises(error):
        trainer.train()
    assert_trainer_is_as_it_was(trainer, budget)

    before = moved_bytes(budget)
    transformers.set_seed(trainer.args.seed)
    trainer.train()
    assert_identical(trainer.model.state_dict(), plain_weights)
    assert moved_bytes(budget) > before


def test_error_in_generation_leaves_nothing_behind(tmp_path):
    budget = lean_budget(tmp_path)
    trainer = make_trainer("GRPO", tmp_path, [MemoryBudgetCallback(budget)])
    trainer.reward_funcs[0] = lambda **_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert_trainer_is_as_it_was(trainer, budget)


@pytest.mark.parametrize("keeps_the_callback", [True, False])
def test_training_again_after_an_error_between_steps(keeps_the_callback, tmp_path):
    budget = lean_budget(tmp_path)
    callback, failing = MemoryBudgetCallback(budget), At("on_step_end", lambda *_, **__: 1 / 0)
    trainer = make_trainer("Trainer", tmp_path, [failing, callback])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert_nothing_is_left(budget, trainer.model)

    before = moved_bytes(budget)
    trainer.remove_callback(failing)
    if not keeps_the_callback:
        trainer.remove_callback(callback)
    trainer.train()
    assert (moved_bytes(budget) > before) == keeps_the_callback
    assert_trainer_is_as_it_was(trainer, budget)


@pytest.mark.parametrize(("event", "steps"), [("on_substep_end", 0), ("on_step_end", 1)])
def test_early_stop_leaves_nothing_behind(event, steps, tmp_path):
    stop = At(event, lambda state, control, **_: setattr(control, "should_training_stop", True))
    budget = lean_budget(tmp_path)
    trainer = train("Trainer", tmp_path, MemoryBudgetCallback(budget), stop)
    assert trainer.state.global_step == steps
    assert moved_bytes(budget) > 0
    assert_trainer_is_as_it_was(trainer, budget)


def test_training_step_that_a_user_patched_in_is_run_and_kept(tmp_path):
    trainer = make_trainer("Trainer", tmp_path, [MemoryBudgetCallback(lean_budget(tmp_path))])
    seen = []

    def patched(*args):
        seen.append(hooks_are_on())
        return Trainer.training_step(trainer, *args)

    trainer.training_step = patched
    trainer.train()
    assert seen == [True] * 6
    assert trainer.training_step is patched


def test_figures_reach_the_history_and_the_loggers_that_come_first(tmp_path):
    written, budget = [], lean_budget(tmp_path)
    logger = At("on_log", lambda *_, logs, **__: written.append(dict(logs)))
    trainer = train("SFT", tmp_path, logger, MemoryBudgetCallback(budget), eval_strategy="epoch")
    report = budget.report()
    assert report.peak_bytes > report.offloaded_bytes + report.recomputed_bytes > 0
    for entries in (written, trainer.state.log_history):
        with_figures = [entry for entry in entries if "memory/peak_bytes" in entry]
        assert with_figures == [entry for entry in entries if "loss" in entry]
        assert len(with_figures) == 3
        assert all(with_figures[-1][f"memory/{name}"] == getattr(report, name) for name in METRICS)


def test_trls_default_checkpointing_is_left_on_and_no_layer_runs_twice(caplog, tmp_path):
    callback = MemoryBudgetCallback()
    trainer = train("SFT", tmp_path, callback, gradient_checkpointing=True)
    report = callback.budget.report()
    assert trainer.model.is_gradient_checkpointing
    assert report.kept_bytes > 0 == report.recomputed_bytes == report.offloaded_bytes
    assert not [record for record in caplog.records if record.name.startswith("torch_storage_ext")]


def test_trls_own_offloader_is_refused(tmp_path):
    trainer = make_trainer("SFT", tmp_path, [MemoryBudgetCallback()])
    trainer.args.activation_offloading = True
    with pytest.raises(ValueError, match="cannot be used with activation_offloading=True"):
        trainer.train()


def test_trainer_that_never_calls_training_step_is_refused(tmp_path):
    trainer = make_trainer("Trainer", tmp_path, [MemoryBudgetCallback()])
    event = trainer.args, trainer.state, trainer.control

    def own_loop(self):
        self.callback_handler.on_train_begin(*event)
        self.callback_handler.on_step_end(*event)

    with pytest.raises(RuntimeError, match="does not call its training_step"):
        own_loop(trainer)
    with pytest.raises(RuntimeError, match="only among the callbacks of a transformers"):
        MemoryBudgetCallback().on_train_begin(*event)


def test_data_parallel_draws_a_warning(caplog, tmp_path):
    callback = MemoryBudgetCallback()
    trainer = make_trainer("Trainer", tmp_path, [callback])
    two_gpus = types.SimpleNamespace(n_gpu=2)
    trainer.add_callback(
        At("on_train_begin", lambda *s, **_: callback.on_train_begin(two_gpus, *s))
    )
    trainer.train()
    assert caplog.text.count("no effect on the replicas of DataParallel") == 1


def test_bad_limit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"limit must be .* not 'lots'"):
        MemoryBudgetCallback("lots")


def test_no_trainer_is_imported_unless_it_is_asked_for():
    run_code("""
        import sys
        import torch_storage_ext.compat.trl, torch_storage_ext.integrations
        assert not {"transformers", "trl", "lightning"} & sys.modules.keys()
    """)
