"""examples/int8_weight.py."""

import contextlib
import copy
import functools
import re
import weakref

import pytest
import torch
from accelerate import cpu_offload
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import torch_storage_ext as tse
from subclass.int8_models import TOKENS, example, small_model, with_lora


@pytest.fixture
def models():
    """A quantized model, and a plain one that has its decoded weights."""
    quantized, plain = small_model(), small_model()
    example.quantize_matrices(quantized)
    plain.load_state_dict(quantized.state_dict())
    return quantized, plain


def test_a_real_model_keeps_its_loss_and_its_words_in_a_quarter_of_the_memory(capsys):
    example.main(["--new-tokens", "2"])
    before, after = re.findall(r"(\d+) MiB  loss (\S+)  (.*)", capsys.readouterr().out)
    assert int(after[0]) < 0.26 * int(before[0])
    assert float(after[1]) == pytest.approx(float(before[1]), rel=0.05)
    assert after[2] == before[2]


def test_outputs_and_the_other_parameters_gradients_are_those_of_the_decoded_weights(models):
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*(model.model.norm.weight.grad for model in models))
    torch.testing.assert_close(*(model(TOKENS, logits_to_keep=2).logits for model in models))


def test_it_stays_quantized_and_tied_through_a_cast_and_a_checkpoint(models, tmp_path):
    quantized, plain = models
    torch.save(quantized.state_dict(), tmp_path / "model.pt")
    with torch.serialization.safe_globals([example.Int8Weight]):
        state = torch.load(tmp_path / "model.pt", weights_only=True)
    assert tse.alias_groups(state) == [["model.embed_tokens.weight", "lm_head.weight"]]
    other = small_model()
    example.quantize_matrices(other)
    other.load_state_dict(state)
    other.double()
    assert other.lm_head.weight.codes.dtype == torch.int8
    torch.testing.assert_close(other(TOKENS).logits.float(), plain(TOKENS).logits)


def test_a_quantized_layer_compiles(models):
    quantized, plain = (model.model.layers[0].mlp for model in models)
    x = torch.randn(2, 3, 32)
    compiled = torch.compile(quantized, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), plain(x))


def matrices(model):
    return [
        weight
        for name, weight in model.named_parameters()
        if weight.dim() == 2 and "lora" not in name
    ]


def assert_same_int8_model(actual, expected):
    assert {type(weight) for weight in matrices(actual)} == {example.Int8Weight}
    assert actual.lm_head.weight is actual.model.embed_tokens.weight
    assert torch.equal(actual(TOKENS).logits, expected(TOKENS).logits)


def test_it_round_trips_through_safetensors_into_a_model_that_was_built_on_meta(models, tmp_path):
    quantized, file = models[0], tmp_path / "model.safetensors"
    tensors, metadata = tse.flatten_state_dict(quantized.state_dict())
    save_file(tensors, file, metadata)
    assert not any(name.startswith("lm_head") for name in tensors)
    with safe_open(file, "pt") as opened:
        state = tse.unflatten_state_dict(load_file(file), opened.metadata(), [example.Int8Weight])
    other = copy.deepcopy(quantized).to("meta").to_empty(device="cpu")
    other.load_state_dict(state)
    other.model.rotary_emb = quantized.model.rotary_emb  # Its buffers are in no state dict.
    assert_same_int8_model(other, quantized)


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
def test_it_round_trips_through_save_pretrained(models, tmp_path, shard_size):
    model = models[0]
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=shard_size)
    example.save(model, tmp_path)
    assert_same_int8_model(example.load(tmp_path), model)
    with pytest.raises(OSError, match="no file named"):  # It would find no weight by its name.
        type(model).from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")  # safetensors tries that next.
def test_saving_it_unflattened_names_the_remedy(models, tmp_path):
    for save in (models[0].save_pretrained, lambda at: save_file(models[0].state_dict(), at / "f")):
        with pytest.raises(RuntimeError, match="flatten_state_dict"):
            save(tmp_path)


def test_loading_a_float_checkpoint_quantizes_it(models):
    quantized, other = models[0], small_model()
    quantized.load_state_dict(other.state_dict())
    example.quantize_matrices(other)
    assert_same_int8_model(quantized, other)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_peft_trains_lora_as_on_the_decoded_weights_and_merges_it(models, safe_merge):
    quantized, plain = map(with_lora, models)
    for model in (quantized, plain):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=5)
        for _ in range(3):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(quantized(TOKENS).logits, plain(TOKENS).logits)
    before = [weight.decode() for weight in matrices(quantized)]
    quantized, plain = (m.merge_and_unload(safe_merge=safe_merge) for m in (quantized, plain))
    moved = 0
    for old, new, expected in zip(before, matrices(quantized), matrices(plain), strict=True):
        half_a_step = 0.501 * new.scales[:, None]
        assert ((new.decode() - expected).abs() <= half_a_step).all()
        moved += ((old - expected).abs() > 2 * half_a_step).any()
    assert moved == 3


def test_accelerate_offloads_it_to_the_cpu(models):
    quantized = models[0]
    expected, kinds = quantized(TOKENS).logits, []
    layer = cpu_offload(quantized, torch.device("cpu")).lm_head
    layer._old_forward = lambda x, run=layer._old_forward: (
        kinds.append(type(layer.weight)) or run(x)
    )
    for _ in range(2):
        assert torch.equal(quantized(TOKENS).logits, expected)
        assert layer.weight.codes.is_meta
    assert kinds == [example.Int8Weight] * 2


def lora_gradients(model, context):
    model.zero_grad()
    with context:
        loss = model(TOKENS, labels=TOKENS).loss
    loss.backward()
    return [p.grad for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("limit", [0, None])
def test_a_memory_budget_neither_keeps_nor_offloads_a_decoded_weight(
    models, limit, tmp_path, monkeypatch
):
    quantized, plain = map(with_lora, models)
    expected = lora_gradients(quantized, contextlib.nullcontext())
    decode, decoded = example.Int8Weight.decode, []

    def decode_alone(weight):
        assert all(storage() is None for storage in decoded), "an earlier one is still kept"
        values = decode(weight)
        decoded.append(weakref.ref(values.untyped_storage()))
        return values

    monkeypatch.setattr(example.Int8Weight, "decode", decode_alone)
    ours, theirs = (tse.MemoryBudget(limit, min_bytes=0, directory=tmp_path) for _ in range(2))
    for _ in range(2):
        torch.testing.assert_close(lora_gradients(quantized, ours), expected, rtol=0, atol=0)
        lora_gradients(plain, theirs)
    assert len(decoded) > 16
    # The plain model's weights are parameters, so all that leaves it is its activations.
    left, activations = (b.stats.bytes_offloaded + b.stats.bytes_recomputed for b in (ours, theirs))
    assert left <= activations
    assert (left > 0) == (limit == 0)
