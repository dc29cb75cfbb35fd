"""The language model that the demo and the benchmarks train, with LoRA."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

from comparison.trainer import Workload

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_model(name: str | None, **shape: Any) -> Any:
    """Loads a pretrained model. For None, makes one of the default shape with random weights."""
    silence_transformers()
    if name is None:
        config = transformers.LlamaConfig(**{**DEFAULT_SHAPE, **shape})
        return transformers.LlamaForCausalLM(config)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def with_lora(model: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it by itself for GPT-2.
        return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()


def checkpoint_layers(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None)  # The method's newer name.
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    model.disable_input_require_grads()  # Only reentrant checkpointing needs those gradients.


def language_loss(model: Any, tokens: torch.Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def language_workload(
    model: Any, tokens: torch.Tensor, loss: Callable[[Any, torch.Tensor], Any] = language_loss
) -> Workload:
    return Workload(
        model, functools.partial(loss, model, tokens), functools.partial(checkpoint_layers, model)
    )


def lora_workload(name: str | None, tokens: list[list[int]]) -> Workload:
    return language_workload(with_lora(load_model(name)), torch.tensor(tokens))
