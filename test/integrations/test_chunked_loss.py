"""`chunked_loss` in a loop of one's own. The oracle is the same model without it."""

import contextlib
import copy
import threading

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_storage_ext as tse
from integrations.checks import hooks_are_on, lean_budget
from integrations.language_models import (
    WORDS,
    LogitsWatch,
    assert_close,
    both,
    gradients,
    hooks_of,
    make_batch,
    make_model,
    step,
)
from offload_support import assert_identical
from torch_storage_ext.integrations._loss import logits as lazy_logits
from torch_storage_ext.integrations._loss.block import chunking
from torch_storage_ext.integrations.transformers import chunked_loss

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|peft|torch)")
SEQ2SEQ = {"task": transformers.AutoModelForSeq2SeqLM, "decoder_start_token_id": 0}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {},
    "phi": {},  # The head has a bias.
    "gptj": {},
    "opt": {"word_embed_proj_dim": 8},
    "bloom": {},
    "gpt_neox": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "mamba": {},
    "bert": {"is_decoder": True},  # The head is the last of several layers.
    "trocr": {},  # It calls CrossEntropyLoss itself.
    "bart": {**SEQ2SEQ, "encoder_layers": 1, "encoder_ffn_dim": 32},  # It adds a buffer.
}


@pytest.fixture
def no_full_logits(monkeypatch):
    monkeypatch.setattr(lazy_logits._Memory, "fill", lambda _: pytest.fail("the logits were read"))


@pytest.mark.usefixtures("no_full_logits")
class TestSameLossAndGradients:
    @pytest.mark.parametrize("kind", ARCHITECTURES)
    def test_architecture(self, kind):
        model = make_model(kind, **ARCHITECTURES[kind])
        with LogitsWatch() as watch:
            chunked = step(model, chunked_loss(model))
        assert 0 < watch.most_tokens <= 4
        assert_close(chunked, step(model))

    @pytest.mark.parametrize(
        "make_config",
        [
            lambda: peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
            lambda: peft.LoraConfig(target_modules=["lm_head"], lora_dropout=0.3),
            lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
            lambda: peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 50]),
            lambda: peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[]),
            lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
        ],
        ids=["LoRA", "LoRA-on-head", "saved-head", "some-tokens", "IA3-on-head", "prompt"],
    )
    def test_peft(self, make_config):
        model = peft.get_peft_model(make_model(tie_word_embeddings=True), make_config()).train()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
        assert_close(step(model, chunked_loss(model)), step(model))

    def test_layers_compiled_one_by_one(self):
        model = make_model()
        plain = step(model)
        model.model.layers[0].mlp.compile(backend="eager")
        assert_close(step(model, chunked_loss(model)), plain)

    def test_parametrized_head_in_a_wrapper_of_ones_own(self):
        model = make_model()
        torch.nn.utils.parametrizations.weight_norm(model.lm_head)
        assert_close(step(model, chunked_loss(torch.nn.ModuleList([model]))), step(model))

    @pytest.mark.parametrize("chunk_tokens", [1, 5, 39, 1000])
    def test_any_size_of_chunk(self, chunk_tokens, device):
        model, batch = make_model("phi").to(device), make_batch(device)
        assert_close(step(model, chunking(model, chunk_tokens), batch), step(model, None, batch))

    @pytest.mark.parametrize("count", [None, 0, 50])
    def test_every_label_ignored(self, count):
        model, batch = make_model(), make_batch()
        batch |= {"labels": torch.full_like(batch["labels"], -100), "num_items_in_batch": count}
        assert_close(step(model, chunked_loss(model), batch), step(model, None, batch))

    @pytest.mark.parametrize(
        "more",
        [{"shift_labels": make_batch(seed=1)["labels"]}, {"ignore_index": 5}],
        ids=["shift_labels", "ignore_index"],
    )
    def test_arguments_of_the_loss(self, more):
        model, batch = make_model(), make_batch() | more
        batch["labels"][batch["labels"] == -100] = 5
        assert_close(step(model, chunked_loss(model), batch), step(model, None, batch))

    def test_accumulation_with_several_graphs_alive(self):
        def run(block):
            model = make_model(tie_word_embeddings=True)
            for _ in range(2):
                with block(model):
                    batches = [make_batch(length=9 + i, seed=i) for i in range(3)]
                    count = torch.tensor(70)
                    losses = [model(**each, num_items_in_batch=count).loss for each in batches]
                    losses[0] *= 2  # As Trainer does.
                    (losses[0] - losses[1]).backward()
                losses[2].backward()
            return gradients(model)

        assert_close(run(chunked_loss), run(contextlib.nullcontext))

    def test_backward_twice_needs_retain_graph(self):
        model = make_model()
        with chunked_loss(model):
            loss = model(**make_batch()).loss
        (loss * 0.3).backward(retain_graph=True)
        (loss * 0.4).backward()
        assert_close({"loss": loss.detach(), **gradients(model)}, step(copy.deepcopy(model)))
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_evaluation(self, mode):
        model = make_model("gemma2")
        with mode():
            with chunked_loss(model):
                loss = model(**make_batch()).loss
            torch.testing.assert_close(loss, model(**make_batch()).loss)
        assert not loss.requires_grad

    @pytest.mark.parametrize("is_reentrant", [False, True])
    def test_checkpointing_under_a_budget(self, is_reentrant, device, tmp_path):
        model, batch = make_model("gemma2").to(device), make_batch(device)
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        plain, budget = step(model, None, batch), lean_budget(tmp_path)
        for _ in range(2):
            assert_close(step(model, both(budget, chunked_loss(model)), batch), plain)

    @pytest.mark.parametrize("is_reentrant", [False, True])
    @pytest.mark.parametrize("ends_first", [False, True])
    @pytest.mark.parametrize("limit", [0, None])
    def test_head_and_loss_in_a_region(self, is_reentrant, ends_first, limit, tmp_path):
        def run(block):
            model, batch = make_model(), make_batch()
            embeddings = model.get_input_embeddings()(batch.pop("input_ids"))

            def region(embeddings):
                return model(inputs_embeds=embeddings, **batch).loss.sin()

            with contextlib.ExitStack() as stack:
                stack.enter_context(block(model))
                loss = checkpoint(region, embeddings, use_reentrant=is_reentrant)
                if ends_first:
                    stack.close()
                loss.backward()
            return gradients(model)

        budget = tse.MemoryBudget(limit, min_bytes=1024, directory=tmp_path)
        with LogitsWatch() as watch:
            chunked = run(lambda model: both(budget, chunked_loss(model)))
        assert 0 < watch.most_tokens <= 4
        assert_close(chunked, run(contextlib.nullcontext))

    def test_region_from_before_the_block_runs_again_as_it_was(self):
        model = make_model()
        loss = checkpoint(lambda: model(**make_batch()).loss, use_reentrant=False)
        with chunked_loss(model):
            (loss * 0.7).backward()
        assert_close({"loss": loss.detach(), **gradients(model)}, step(make_model()), 0)

    @pytest.mark.parametrize("offloads_head", [False, True])
    def test_device_map(self, offloads_head, accelerator):
        """The logits go from the head's device to that of the inputs."""

        def run(block):
            model = make_model("gemma2", tie_word_embeddings=False)
            model.lm_head.requires_grad_(not offloads_head)
            hook = AlignDevicesHook(accelerator, offload=offloads_head)
            add_hook_to_module(model.lm_head, hook)
            add_hook_to_module(model, AlignDevicesHook("cpu", io_same_device=True))
            with block(model):
                output = model(**make_batch())
            assert output.logits.is_cpu
            (output.loss + output.logits[make_batch()["labels"] > 0].amax(-1).mean()).backward()
            return {"loss": output.loss.detach(), **gradients(model)}

        assert_close(run(chunked_loss), run(contextlib.nullcontext))

    @pytest.mark.parametrize("kind", ["phi", "gemma2"])
    @pytest.mark.parametrize(
        ("dtype", "scale", "tolerance"), [(torch.bfloat16, 1, 3e-2), (torch.float16, 4096, 3e-3)]
    )
    def test_autocast(self, kind, dtype, scale, tolerance, device, tmp_path):
        model, batch = make_model(kind).to(device), make_batch(device)
        plain = step(model, torch.autocast(device, dtype), batch, scale)
        block = both(lean_budget(tmp_path), torch.autocast(device, dtype), chunked_loss(model))
        chunked = step(model, block, batch, scale)
        torch.testing.assert_close(chunked["loss"].cpu(), plain["loss"].cpu(), rtol=1e-4, atol=0)
        # The keys' bias has no true gradient, so it is all rounding.
        wanted = {name: each for name, each in plain.items() if "k_proj.bias" not in name}
        assert_close({name: chunked[name] for name in wanted}, wanted, tolerance)

    def test_plain_call_later_in_the_same_autocast(self):
        model = make_model()
        plain = step(model, torch.autocast("cpu"))
        model.zero_grad()
        with torch.autocast("cpu"):
            with chunked_loss(model):
                model(**make_batch())
            loss = model(**make_batch()).loss
        (loss * 0.7).backward()
        assert_close({"loss": loss.detach(), **gradients(model)}, plain, 0)

    def test_loss_scale_keeps_small_float16_gradients(self):
        model = make_model()
        with torch.no_grad():
            model.lm_head.weight *= 4  # Many words are then too unlikely for float16.
        plain = step(model, torch.autocast("cpu", torch.float16), scale=2**13)
        block = both(torch.autocast("cpu", torch.float16), chunked_loss(model))
        chunked = step(model, block, scale=2**13)
        sizes = [each["lm_head.weight"].norm(dim=1) for each in (chunked, plain)]
        torch.testing.assert_close(*sizes, rtol=2e-2, atol=0)

    def test_many_chunks_do_not_add_up_bfloat16_rounding(self):
        model, batch = make_model().bfloat16(), make_batch(length=128)
        chunked, plain = step(model, chunking(model, 1), batch), step(model, None, batch)
        error = chunked["lm_head.weight"].float() - plain["lm_head.weight"].float()
        assert error.norm() < 0.006 * plain["lm_head.weight"].float().norm()


class TestCost:
    @pytest.mark.parametrize("trains_head", [False, True])
    def test_no_more_arithmetic_than_plain_training(self, trains_head):
        model, counts = make_model(), []
        model.lm_head.requires_grad_(trains_head)
        for block in (None, chunked_loss(model)):
            with FlopCounterMode(display=False) as counter:
                step(model, block)
            counts.append(counter.get_total_flops())
        assert counts[1] == counts[0]

    def test_same_bits_under_any_limit(self, device, tmp_path):
        model, batch = make_model().to(device), make_batch(device)
        alone = step(model, chunked_loss(model), batch)
        for budget in (lean_budget(tmp_path), tse.MemoryBudget()):
            assert_identical(step(model, both(budget, chunked_loss(model)), batch), alone)

    @pytest.mark.parametrize("trains_head", [False, True])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("kind", ["llama", "gemma2"])
    def test_both_passes_stay_within_the_limit(self, kind, dtype, trains_head, accelerator):
        model = make_model(kind, vocab_size=4096, hidden_size=32).to(accelerator, dtype)
        model.get_input_embeddings().requires_grad_(trains_head)
        model.lm_head.requires_grad_(trains_head)
        batch = make_batch(accelerator, length=128)
        room = 3 << 20  # Half of what the logits take in float32.
        limit = torch.accelerator.memory_allocated() + room
        budget = tse.MemoryBudget(limit, min_bytes=1024)
        torch.accelerator.reset_peak_memory_stats()
        for _ in range(3):
            step(model, both(budget, chunked_loss(model)), batch)
        assert torch.accelerator.max_memory_allocated() <= limit

    @pytest.mark.parametrize("trains_head", [False, True])
    @pytest.mark.parametrize(
        ("dtype", "autocasts"),
        [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)],
    )
    def test_never_more_memory_than_plain(self, dtype, autocasts, trains_head, accelerator):
        model = make_model(vocab_size=2048, hidden_size=64).to(accelerator, dtype)
        model.get_input_embeddings().requires_grad_(False)
        model.lm_head.requires_grad_(trains_head)
        for length in (2, 5, 10, 21, 22, 64):  # Times 3 is the number of tokens.
            batch, peaks = make_batch(accelerator, length), []
            for block in (contextlib.nullcontext, chunked_loss):
                model.zero_grad()
                torch.accelerator.reset_peak_memory_stats()
                autocast = torch.autocast(accelerator, torch.bfloat16, autocasts)
                step(model, both(autocast, block(model)), batch)
                peaks.append(torch.accelerator.max_memory_allocated())
            assert peaks[1] <= peaks[0], length

    @pytest.mark.sim
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_host_never_waits_for_a_chunk(self, dtype):
        import sim_device

        model, batch, waits = make_model("gemma2").to("sim", dtype), make_batch("sim"), []
        for block in (None, chunking(model, 2)):
            sim_device.reset_counters()
            step(model, block, batch)
            waits.append(sim_device.counters().host_blocks)
        assert waits[1] <= waits[0]


class TestRefusals:
    @pytest.mark.parametrize("is_added", [False, True])
    def test_loss_that_mixes_the_tokens_logits(self, is_added):
        model = make_model()
        usual = model.loss_function if is_added else lambda **_: 0
        model.loss_function = lambda **kw: usual(**kw) + kw["logits"].logsumexp(1).mean()
        with pytest.raises(RuntimeError, match=r"LlamaForCausalLM cannot .*`logsumexp` needs all"):
            step(model, chunked_loss(model))

    def test_forward_that_goes_around_the_head(self):
        model = make_model()
        model.forward = lambda **_: (model.lm_head.weight.sum(),)
        with pytest.raises(RuntimeError, match="never calls its output head"), chunked_loss(model):
            model(**make_batch())

    def test_head_that_is_no_linear_layer(self):
        model = make_model()
        model.lm_head.forward = lambda hidden: hidden @ model.lm_head.weight.T
        with pytest.raises(RuntimeError, match="what a linear layer in the output head returns"):
            step(model, chunked_loss(model))
        model.lm_head = torch.nn.Embedding(WORDS, 16)
        with pytest.raises(RuntimeError, match="of class Embedding, has no linear layer"):
            step(model, chunked_loss(model))

    def test_head_whose_weight_is_a_tensor_subclass(self):
        class Packed(torch.Tensor):
            pass

        model = make_model()
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.as_subclass(Packed))
        with pytest.raises(RuntimeError, match="its output head works on a Packed"):
            step(model, chunked_loss(model))

    def test_model_without_a_head(self):
        with pytest.raises(RuntimeError, match=r"LlamaModel cannot .* `get_output_embeddings"):
            chunked_loss(make_model().model).__enter__()

    @pytest.mark.parametrize("is_given_the_wrapper", [False, True])
    def test_whole_model_compiled(self, is_given_the_wrapper):
        model = make_model()
        compiled = torch.compile(model, backend="eager")
        with pytest.raises(RuntimeError, match="the whole model is compiled"):
            step(compiled, chunked_loss(compiled if is_given_the_wrapper else model))

    def test_second_derivative(self):
        model = make_model()
        with chunked_loss(model):
            loss = model(**make_batch()).loss
        with pytest.raises(RuntimeError, match="create_graph=True"):
            torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)

    def test_label_outside_the_vocabulary(self):
        model, batch = make_model(), make_batch()
        batch["labels"][1, 5] = WORDS
        with pytest.raises(IndexError, match="out of bounds"):
            step(model, chunked_loss(model), batch)


class TestModelIsAsItWas:
    @pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
    @pytest.mark.parametrize("place", ["model.norm", "lm_head"])
    def test_after_an_error(self, place, error):
        def fail(*args):
            raise error

        model = make_model()
        plain, before = step(model), hooks_of(model)
        with model.get_submodule(place).register_forward_hook(fail), pytest.raises(error):
            step(model, chunked_loss(model))
        assert hooks_of(model) == before
        assert not torch.overrides.has_torch_function((torch.ones(1),))
        assert not hooks_are_on()
        assert type(model(**make_batch()).logits) is torch.Tensor
        assert_close(step(model, chunked_loss(model)), plain)

    def test_after_nested_blocks(self):
        model = make_model()
        plain, before = step(model), hooks_of(model)
        assert_close(step(model, both(chunked_loss(model), chunked_loss(model))), plain)
        assert hooks_of(model) == before

    def test_for_a_copy_and_for_another_thread(self):
        model, outputs = make_model(), []
        with chunked_loss(model):
            outputs.append(copy.deepcopy(model)(**make_batch()))
            thread = threading.Thread(target=lambda: outputs.append(model(**make_batch())))
            thread.start()
            thread.join()
        assert [type(each.logits) for each in outputs] == [torch.Tensor] * 2
