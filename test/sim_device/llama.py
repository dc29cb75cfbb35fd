"""Llama-3-8B's layers on an H100, scaled down so that the simulated times are the full-size ones.

    with h100():
        model, tokens = llama("sim"), llama_tokens("sim")
        llama_loss(model, tokens).backward()

Widths and lengths are cut by `SCALE`. A matrix product then has SCALE**3 times less arithmetic, and
a tensor SCALE**2 times fewer bytes, so the rates and the allocator's sizes are cut to match.
There are then as many segments and pages as at full size, and a byte costs SCALE**2 times as much
to pin.
"""

import contextlib

import torch
import transformers

import torch_storage_ext as tse

from . import Costs, Rates, allocator_scale, costs, rates

SCALE = 32
# Scaled activations are below the offloader's default `min_bytes`, so pass it this one.
MIN_BYTES = 2048
# The real model has 128,256 words. With so many, the logits would set the peak in every mode.
_WORDS = 4096


def h100_rates(link_gb_per_second=50, scale=SCALE):
    return Rates(
        flops_per_second=600e12 / scale**3,
        memory_bytes_per_second=3e12 / scale**2,
        link_bytes_per_second=link_gb_per_second * 1e9 / scale**2,
        kernel_seconds=2e-6,
        launch_seconds=5e-6,
        tile_length=Rates().tile_length / scale,
    )


def h100_costs(scale=SCALE):
    return Costs(pin_seconds_per_byte=Costs().pin_seconds_per_byte * scale**2)


@contextlib.contextmanager
def h100(link_gb_per_second=50, scale=SCALE):
    """Makes the simulated device an H100 in miniature: its rates, sizes and driver's costs.

    Build the model inside the block, so that its weights lie in miniature segments too.
    """
    with (
        rates(h100_rates(link_gb_per_second, scale)),
        allocator_scale(scale**2),
        costs(h100_costs(scale)),
    ):
        yield


def budget(limit=None, **settings):
    return tse.MemoryBudget(limit, min_bytes=MIN_BYTES, **settings)


def sizes(layers, scale, words=_WORDS):
    """The arguments for a configuration of transformers."""
    heads = 32 if scale == 1 else 4
    return {
        "vocab_size": words // scale,
        "hidden_size": 4096 // scale,
        "intermediate_size": 14336 // scale,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "max_position_embeddings": 32_768,
        "use_cache": False,
    }


def from_config(config, device):
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    return model.train()


def llama(device, layers=16, scale=SCALE, words=_WORDS):
    """transformers' Llama in bf16 with random weights, all of them trainable."""
    return from_config(transformers.LlamaConfig(**sizes(layers, scale, words)), device)


def llama_tokens(device, batch=2, length=None, scale=SCALE):
    """Random tokens. The default length stands for 4,096."""
    return torch.randint(_WORDS // scale, (batch, length or 4096 // scale)).to(device)


def llama_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss
