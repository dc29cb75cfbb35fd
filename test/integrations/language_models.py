"""Tiny language models, and what the tests of the chunked loss ask of them."""

import contextlib

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WORDS = 101  # No other dimension has this size, so it identifies logits.
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rotary_dim": 4,
    "intermediate_size": 32,
    "ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_model(kind="llama", task=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    defaults = transformers.AutoConfig.for_model(kind)
    sizes = {name: size for name, size in _SIZES.items() if name in defaults.to_dict()}
    sizes |= {name: _SIZES[name] for name in defaults.attribute_map if name in _SIZES}
    model = task.from_config(transformers.AutoConfig.for_model(kind, **{**sizes, **settings}))
    with torch.no_grad():  # Logits near zero would hide a missing cap or bias.
        for parameter in model.get_output_embeddings().parameters():
            parameter.normal_(std=0.5)
    return model.train()


def make_batch(device="cpu", length=13, seed=0):
    tokens = torch.randint(3, WORDS, (3, length), generator=torch.Generator().manual_seed(seed))
    labels = tokens.clone()
    labels[0, :7] = labels[2, -2:] = -100
    return {"input_ids": tokens.to(device), "labels": labels.to(device), "use_cache": False}


@contextlib.contextmanager
def both(*blocks):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(block) for block in blocks]


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def step(model, block=None, batch=None, scale=0.7):
    """The loss and the gradients of one step, whose backward pass comes after `block`."""
    torch.manual_seed(1)
    model.zero_grad()
    with block or contextlib.nullcontext():
        loss = model(**(batch or make_batch())).loss
    (loss * scale).backward()
    return {"loss": loss.detach(), **gradients(model)}


def assert_close(actual, expected, tolerance=2e-5):
    """Each tensor is within `tolerance` times the largest of its expected elements."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if wanted is None:
            assert actual[name] is None, name
            continue
        torch.testing.assert_close(
            actual[name].cpu(),
            wanted.cpu(),
            rtol=0,
            atol=tolerance * wanted.cpu().nan_to_num().abs().max().item() + 1e-7,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


class LogitsWatch(TorchDispatchMode):
    """Finds the most tokens whose logits were ever in one tensor."""

    def __init__(self, words=WORDS):
        super().__init__()
        self.most_tokens, self._words = 0, words

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "softmax" in func.__name__ or "mm" in func.__name__:
            for each in tree_leaves(result):
                if type(each) is torch.Tensor and each.shape[-1:] == (self._words,):
                    self.most_tokens = max(self.most_tokens, each.shape[:-1].numel())
        return result


def hooks_of(model):
    return [
        (list(each._forward_pre_hooks), list(each._forward_hooks), sorted(vars(each)))
        for each in model.modules()
    ]
