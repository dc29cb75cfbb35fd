"""The report's advice, on transformers' Llama: each note appears only when its cause is there."""

import functools

import pytest
import torch
import transformers
from torch.utils import checkpoint

import torch_storage_ext as tse
from offload_support import selective_cache_flag
from sim_device.transformer import Transformer, random_tokens

CAUSES = {
    "logits": "The logits set the peak",
    "compiled": "compiled as a whole",
    "cache": "key-value cache",
    "selective": "selective checkpointing",
    "autocast": "Autocast's cache",
    "small": "Many small storages",
    "fits": "Every activation stayed",
    "outside": "after the `with` block",
    "gradients": "gradients fill the memory",
}


@pytest.fixture(params=["offloader", "budget"])
def context(request):
    if request.param == "budget":
        return tse.MemoryBudget(0, min_bytes=32 << 10)
    return tse.ActivationOffloader(window_count=1, min_bytes=32 << 10)


def llama(layers=6, words=64, width=64, key_value_heads=2):
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=key_value_heads,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def tokens(batch=16):
    return torch.randint(64, (batch, 32))


def causes_in(context):
    text = " ".join(str(context.report()).split())
    return {name for name, words in CAUSES.items() if words in text}


def causes_after_training(context, forward):
    """The process grows by itself in a first step, as code is loaded, so this runs two."""
    for _ in range(2):
        with context:
            loss = forward()
        loss.backward()
    return causes_in(context)


def diagnose(context, model, batch=16, **arguments):
    words = tokens(batch)
    return causes_after_training(
        context, lambda: model(input_ids=words, labels=words, **arguments).loss
    )


def test_the_logits(context):
    model = llama(layers=1, words=2048)
    assert diagnose(context, model) == {"logits"}
    assert "they take 4.0 MiB" in str(context.report())


def test_a_loss_outside_the_block(context):
    model, words = llama(layers=1, words=2048), tokens()
    for _ in range(2):
        with context:
            logits = model(input_ids=words).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), words.flatten()).backward()
    assert causes_in(context) == {"outside"}


@pytest.mark.parametrize("key_value_heads", [2, 1])
def test_a_key_value_cache(key_value_heads, context):
    model = llama(layers=8, key_value_heads=key_value_heads)
    # The batch is large, so that the cache stands out from what is on its way to the disk.
    assert diagnose(context, model, batch=128, use_cache=True) == {"cache"}


def test_a_model_with_none_of_these_gets_no_advice(context):
    # The batch is large, so that the step stands out from the drift of the process's memory.
    assert diagnose(context, llama(), batch=128) == set()


def test_selective_checkpointing_but_not_the_plain_kind(context):
    keep_products = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    for context_fn, expected in (
        (keep_products, {"selective"}),
        (checkpoint.noop_context_fn, set()),
    ):
        model = llama()
        for layer in model.model.layers:
            layer.forward = functools.partial(
                checkpoint.checkpoint,
                layer.forward,
                use_reentrant=False,
                context_fn=context_fn,
                **selective_cache_flag(False),
            )
        assert diagnose(context, model) == expected


def test_autocasts_cache(context):
    model = llama(layers=4, width=256)
    for cache_enabled in (True, False):
        autocast = torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled)
        assert ("autocast" in diagnose(context, autocast(model), batch=1)) == cache_enabled


def test_many_small_storages(context):
    assert diagnose(context, llama(), batch=2) == {"small"}


def test_gradients_at_the_end_of_backward():
    model, budget = llama(layers=4, width=256), tse.MemoryBudget(0, min_bytes=1024)
    model.register_forward_pre_hook(lambda *_: model.zero_grad())
    assert diagnose(budget, model, batch=1) == {"gradients"}


def test_a_slight_growth_through_backward_is_not_blamed_on_gradients(context):
    x, held = torch.ones(1 << 20, requires_grad=True), []
    for _ in range(2):
        with context:
            hidden = x
            for _ in range(20):
                hidden = hidden.cumsum(0).sin()
                hidden.register_hook(lambda _: held.append(torch.ones(1 << 15)))
            loss = hidden.sum()
            del hidden
        torch.autograd.grad(loss, x)
    assert "gradients" not in causes_in(context)


def test_a_step_that_fits():
    assert diagnose(tse.MemoryBudget(None, min_bytes=0), llama(layers=2)) == {"fits"}


# Dynamo hides this warning of its own, unless warnings are errors.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_wholly_compiled_model_but_not_compiled_layers():
    """The model is our own, because torch 2.6 cannot compile transformers' Llama."""
    model, offloader = Transformer(layers=3), tse.ActivationOffloader(window_count=1)
    whole = torch.compile(model, backend="aot_eager")
    assert causes_after_training(offloader, lambda: whole(random_tokens())) == {"compiled"}
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    assert "compiled" not in causes_after_training(offloader, lambda: model(random_tokens()))
    torch.compiler.reset()


def test_weights_that_compiled_code_saves_are_not_activations():
    offloader, layer = tse.ActivationOffloader(), torch.nn.Linear(512, 512)
    x = torch.randn(64, 512, requires_grad=True)
    with offloader:
        loss = torch.compile(lambda x: layer(x.exp()).sum(), backend="aot_eager")(x)
    loss.backward()
    report = offloader.report()
    assert report.kept_bytes + report.offloaded_bytes == x.nbytes
    torch.compiler.reset()
