"""examples/int8_weight.py, and a small language model to try it on."""

import importlib.util
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from support import ROOT

# Imported under a name, since a checkpoint refers to the class by its module.
spec = importlib.util.spec_from_file_location("int8_weight", ROOT / "examples" / "int8_weight.py")
example = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)

TOKENS = torch.arange(12).view(2, 6)


def small_model():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    return AutoModelForCausalLM.from_config(config)


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj", "up_proj"]))
