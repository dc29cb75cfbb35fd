"""The stacks that people train, built on the layers of llama.py.

    with llama.h100():
        stack = STACKS["qlora"]("sim")
        stack.set_checkpointing(True)
        stack.loss(stack.tokens()).backward()

Weights, tokens and dropout follow `torch.manual_seed`. With `scale=1` a stack has its full size,
for a real accelerator.
"""

import dataclasses
import functools

import torch
import transformers
from torch.utils.checkpoint import checkpoint

from . import llama
from .fused import fuse
from .llama import SCALE
from .packed import pack_base_layers


@dataclasses.dataclass
class Stack:
    """A model, and the shape of the batches that it trains on."""

    model: torch.nn.Module
    batch: int
    length: int

    def tokens(self, batch=None, length=None):
        shape = batch or self.batch, length or self.length
        return torch.randint(self.model.config.vocab_size, shape).to(self.model.device)

    def loss(self, tokens):
        return llama.llama_loss(self.model, tokens)

    def set_checkpointing(self, enabled, **options):
        """Switches transformers' own checkpointing of each layer, which is not reentrant."""
        model = self.model
        renamed = hasattr(model, "activation_checkpointing_enable")
        prefix = "activation_checkpointing" if renamed else "gradient_checkpointing"
        own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        if enabled:
            getattr(model, f"{prefix}_enable")({"use_reentrant": False, **options}, **own)
            # Only the reentrant kind needs these gradients. With them, the step would do more work.
            model.disable_input_require_grads()
        else:
            getattr(model, f"{prefix}_disable")()


def _fused(device, layers, scale):
    return fuse(llama.llama(device, layers, scale))


def with_lora(device, layers, scale, base=llama.llama):
    import peft  # It is slow to import, and most stacks do without it.

    rank = max(32 // scale, 1)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        lora_dropout=0.05,
        target_modules="all-linear",
        init_lora_weights=False,  # Otherwise half the weights are 0, and so half the gradients.
    )
    return peft.get_peft_model(base(device, layers, scale), config).train()


def with_qlora(device, layers, scale, base=llama.llama):
    return pack_base_layers(with_lora(device, layers, scale, base))


def _compiled(device, layers, scale):
    model = llama.llama(device, layers, scale)
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    return model


def _experts(device, layers, scale):
    sizes = llama.sizes(layers, scale)
    config = transformers.MixtralConfig(**sizes, num_local_experts=4, num_experts_per_tok=2)
    return llama.from_config(config, device)


def _vocabulary(device, layers, scale):
    return llama.llama(device, layers, scale, words=128_256)


def llama_8b_with_qlora(device, layers, scale=SCALE):
    """QLoRA and fused kernels, with the real vocabulary. It trains on one sequence at a time."""
    model = with_qlora(device, layers, scale, base=lambda *arguments: fuse(_vocabulary(*arguments)))
    return Stack(model, 1, 4096 // scale)


def _builder(make_model, depth=16, batch=2, length=4096):
    def build(device, layers=None, scale=SCALE):
        return Stack(make_model(device, layers or depth, scale), batch, length // scale)

    return build


# Each takes `(device, layers=None, scale=SCALE)`, and returns a `Stack`.
STACKS = {
    "plain": _builder(llama.llama),
    "lora": _builder(with_lora),
    "fused": _builder(_fused),
    "qlora": _builder(with_qlora),
    "qlora_fused": _builder(functools.partial(with_qlora, base=_fused)),
    "compiled": _builder(_compiled),
    "experts": _builder(_experts, depth=8, batch=4),
    "long": _builder(llama.llama, depth=8, batch=1, length=32_768),
    "vocabulary": _builder(_vocabulary),
}


class _CheckpointedFromOutside(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.enabled = layer, False

    def forward(self, *args, **kwargs):
        if self.enabled:
            return checkpoint(self.layer, *args, use_reentrant=False, **kwargs)
        return self.layer(*args, **kwargs)


class _WrappedStack(Stack):
    def set_checkpointing(self, enabled):
        for wrapper in self.model.model.layers:
            wrapper.enabled = enabled


def compiled_inside_checkpoint(device, layers=None, scale=SCALE):
    """The compiled stack, with an eager call of `checkpoint` around each compiled layer.

    With transformers' own checkpointing, how the two nest depends on the packages installed.
    """
    stack = STACKS["compiled"](device, layers, scale)
    decoder = stack.model.model
    decoder.layers = torch.nn.ModuleList(map(_CheckpointedFromOutside, decoder.layers))
    return _WrappedStack(stack.model, stack.batch, stack.length)
