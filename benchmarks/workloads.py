"""The models that the CPU benchmarks train. They are in fp32, unless the name says autocast."""

import functools

import torch
import transformers
from torch.utils.checkpoint import checkpoint

from comparison.language import (
    DEFAULT_MODEL,
    checkpoint_layers,
    language_loss,
    language_workload,
    load_model,
    silence_transformers,
    with_lora,
)
from comparison.trainer import Workload

LOSS_CHUNK_TOKENS = 128


def random_tokens(batch, length):
    return torch.randint(49152, (batch, length), generator=torch.Generator().manual_seed(0))


def chunked_loss(model, tokens):
    """Never holds all the logits: each chunk's are recomputed in backward, in every mode."""
    llama = model.get_base_model()
    hidden = llama.model(input_ids=tokens, use_cache=False).last_hidden_state[:, :-1].flatten(0, 1)
    labels = tokens[:, 1:].flatten()

    def chunk_loss(hidden, labels):
        return torch.nn.functional.cross_entropy(llama.lm_head(hidden), labels, reduction="sum")

    chunks = zip(hidden.split(LOSS_CHUNK_TOKENS), labels.split(LOSS_CHUNK_TOKENS), strict=True)
    losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]
    return sum(losses) / len(labels)


def autocast_loss(model, tokens):
    with torch.autocast("cpu", torch.bfloat16):
        return language_loss(model, tokens)


def smollm2(batch=1, length=512, loss=language_loss):
    model = with_lora(load_model(DEFAULT_MODEL))
    return language_workload(model, random_tokens(batch, length), loss)


def smollm2_with_layers(layers):
    model = with_lora(load_model(None, num_hidden_layers=layers))
    return language_workload(model, random_tokens(1, 512), chunked_loss)


def gpt2():
    return language_workload(load_model("openai-community/gpt2").train(), random_tokens(1, 512))


def gpt2_with_lora():
    """GPT-2 with dropout. It uses LoRA, as with so few tokens full gradients would set the peak."""
    model = with_lora(load_model("openai-community/gpt2"))
    return language_workload(model, random_tokens(1, 320))


def load_classifier(name):
    silence_transformers()
    return transformers.AutoModelForImageClassification.from_pretrained(name).train()


def image_loss(model, batch):
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return lambda: model(pixel_values=images, labels=labels).loss


def vit_with_lora():
    model = with_lora(load_classifier("google/vit-base-patch16-224"))
    return Workload(model, image_loss(model, 3), functools.partial(checkpoint_layers, model))


def resnet50(batch=16):
    model = load_classifier("microsoft/resnet-50")

    def enable_checkpointing():
        for stage in model.resnet.encoder.stages:
            for block in stage.layers:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    return Workload(model, image_loss(model, batch), enable_checkpointing)


WORKLOADS = {
    "smollm2": smollm2,
    "smollm2-chunked": functools.partial(smollm2, batch=2, loss=chunked_loss),
    "6-layers": functools.partial(smollm2_with_layers, 6),
    "60-layers": functools.partial(smollm2_with_layers, 60),
    "gpt2": gpt2,
    "resnet50": resnet50,
    # These four take about two seconds a step on two cores, so that a curve of limits is quick.
    "gpt2-lora": gpt2_with_lora,
    "vit-lora": vit_with_lora,
    "resnet50-8": functools.partial(resnet50, batch=8),
    "smollm2-autocast": functools.partial(smollm2, loss=autocast_loss),
}
