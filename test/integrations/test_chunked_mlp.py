"""`chunked_mlp`. The oracle is the same model without it."""

import contextlib
import copy
import io
import runpy
import threading

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_storage_ext as tse
from integrations.checks import lean_budget
from integrations.language_models import (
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
from support import ROOT
from torch_storage_ext.integrations.transformers import chunked_loss, chunked_mlp

pytestmark = pytest.mark.filterwarnings("ignore:::(transformers|peft|torch|bitsandbytes)\\b")
LENGTH = 32  # A batch has three such sequences, and the models are 16 wide.
INNER = 24  # No other dimension has this size, so it identifies an MLP's activations.


def long_batch(device="cpu"):
    return make_batch(device, LENGTH)


def llama(**settings):
    return make_model(intermediate_size=INNER, num_hidden_layers=2, **settings)


def with_lora(model, dropout=0.0):
    config = peft.LoraConfig(
        target_modules="all-linear", r=3, lora_dropout=dropout, init_lora_weights=False
    )
    return peft.get_peft_model(model, config).train()


def assert_is_chunked_and_right(model, block=None, batch=None, tolerance=2e-5):
    batch = batch or long_batch()
    with LogitsWatch(INNER) as watch:
        chunked = step(model, block or chunked_mlp(model), batch)
    assert 0 < watch.most_tokens <= 16
    assert_close(chunked, step(model, None, batch), tolerance)


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [
        ("gpt2", "right"),
        ("bloom", "right"),  # Its MLP takes the residual too.
        ("mixtral", "right"),  # With the router's loss.
        ("qwen2_moe", "right"),  # With a shared expert.
        ("t5", "right"),
        ("llama4_text", "right, but partly left"),
        ("rwkv", "left as it is"),
        ("opt", "left as it is"),
    ],
)
def test_sample_of_the_architectures(kind, verdict):
    check = runpy.run_path(str(ROOT / "scripts" / "sweep_architectures.py"))["check"]
    assert check(kind).verdict == verdict


class TestSameLossAndGradients:
    def test_with_lora_and_a_chunked_loss(self):
        model = with_lora(llama())
        assert_is_chunked_and_right(model, both(chunked_loss(model), chunked_mlp(model)))

    def test_with_four_bit_weights(self):
        import bitsandbytes

        model = llama().requires_grad_(False)
        for layer in model.model.layers:
            for name, linear in layer.mlp.named_children():
                if isinstance(linear, nn.Linear):
                    packed = bitsandbytes.nn.LinearNF4(*linear.weight.shape[::-1], bias=False)
                    packed.load_state_dict(linear.state_dict())
                    setattr(layer.mlp, name, packed.to("cpu"))
        assert_is_chunked_and_right(with_lora(model), tolerance=1e-3)

    def test_with_fused_kernels_that_overwrite_what_they_saved(self, device, tmp_path):
        from sim_device.fused import fuse

        model = fuse(llama().to(device))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for budget in (lean_budget(tmp_path), tse.MemoryBudget()):
            assert_is_chunked_and_right(model, both(budget, chunked_mlp(model)), long_batch(device))

    @pytest.mark.parametrize("kind", ["llama", "gemma2"])  # The second saves its MLP's result.
    @pytest.mark.parametrize("is_reentrant", [False, True])
    def test_second_runs_after_the_block_draw_the_same_dropout(self, kind, is_reentrant, device):
        model = with_lora(make_model(kind, num_hidden_layers=2), dropout=0.3).to(device)
        without = step(model, chunked_mlp(model), long_batch(device))
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        model.enable_input_require_grads()
        assert_close(step(model, chunked_mlp(model), long_batch(device)), without)

    def test_region_from_before_the_block_runs_again_as_it_was(self):
        model = with_lora(llama(), dropout=0.3)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        plain = step(model, None, long_batch(), scale=1)
        torch.manual_seed(1)
        model.zero_grad()
        loss = model(**long_batch()).loss
        with chunked_mlp(model):
            loss.backward()
        assert_identical({"loss": loss.detach(), **gradients(model)}, plain)

    def test_selective_checkpointing(self):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        assert_is_chunked_and_right(model)

    def test_same_bits_under_any_limit_and_after_the_trial(self, device, tmp_path):
        model, batch = with_lora(llama(), dropout=0.3).to(device), long_batch(device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        first = step(model, chunked_mlp(model), batch)
        for budget in (lean_budget(tmp_path), tse.MemoryBudget(min_bytes=0)):
            for _ in range(2):
                assert_identical(step(model, both(budget, chunked_mlp(model)), batch), first)

    def test_same_bits_with_a_chunked_loss_and_managed_weights(self, device, tmp_path):
        model, batch = with_lora(llama(), dropout=0.3).to(device), long_batch(device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        alone = step(model, both(chunked_loss(model), chunked_mlp(model)), batch)
        budget = tse.MemoryBudget(0, min_bytes=0, directory=tmp_path)
        budget.manage(model)
        for _ in range(2):
            blocks = both(budget, chunked_loss(model), chunked_mlp(model))
            assert_identical(step(model, blocks, batch), alone)

    def test_short_batch_is_unchanged(self):
        model, batch = with_lora(llama(), dropout=0.3), make_batch(length=5)
        assert_identical(step(model, chunked_mlp(model), batch), step(model, None, batch))

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_evaluation(self, mode):
        model = llama().eval()
        with mode():
            with chunked_mlp(model), LogitsWatch(INNER) as watch:
                logits = model(**long_batch()).logits
            torch.testing.assert_close(logits, model(**long_batch()).logits)
        assert watch.most_tokens <= 16

    def test_hook_on_the_mlp_sees_all_tokens(self):
        model, shapes = llama(), []
        model.model.layers[0].mlp.register_forward_hook(lambda *args: shapes.append(args[2].shape))
        assert_is_chunked_and_right(model)
        assert shapes == [(3, LENGTH, 16)] * 2

    @pytest.mark.parametrize("autocasts", [False, True])
    def test_sum_of_a_weights_gradient_does_not_drift(self, autocasts):
        """Summed in bfloat16, these 16 chunks have more than twice the error of one product."""

        def error(block):
            mlp = MLP().to(torch.float32 if autocasts else torch.bfloat16)
            x = (torch.randn(1024, 16) + 1).bfloat16().to(mlp.up.weight.dtype)
            with block(mlp), torch.autocast("cpu", enabled=autocasts):
                mlp(x).sum().backward()
            truth = copy.deepcopy(mlp).double()
            truth.zero_grad()
            truth(x.double()).sum().backward()
            return (mlp.down.weight.grad - truth.down.weight.grad).norm()

        assert error(chunked_mlp) < 1.25 * error(contextlib.nullcontext)


class TestCost:
    def flops(self, model, block):
        step(model, chunked_mlp(model), long_batch())  # The trial is not counted.
        with FlopCounterMode(display=False) as counter:
            step(model, block, long_batch())
        return counter.get_total_flops()

    def test_a_checkpointed_layer_runs_its_mlp_only_twice(self):
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert self.flops(model, chunked_mlp(model)) == self.flops(model, None)

    def test_a_budget_with_room_runs_nothing_again(self):
        model, budget, calls = llama(), tse.MemoryBudget(min_bytes=0), []
        model.gradient_checkpointing_enable({"use_reentrant": False})
        projection = model.model.layers[0].mlp.up_proj
        projection.forward = lambda x: (
            calls.append(x.shape) or functional.linear(x, projection.weight)
        )
        for _ in range(2):
            calls.clear()
            step(model, both(budget, chunked_mlp(model)), long_batch())
        assert sum(each[:-1].numel() for each in calls) == 3 * LENGTH

    @pytest.mark.parametrize("is_trained", [False, True])
    def test_less_memory(self, is_trained, accelerator):
        model = make_model(intermediate_size=256).to(accelerator, torch.bfloat16)
        model.model.layers.requires_grad_(is_trained)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        batch, peaks = make_batch(accelerator, length=86), []
        for block in (contextlib.nullcontext, chunked_mlp):
            model.zero_grad()
            torch.accelerator.reset_peak_memory_stats()
            step(model, both(chunked_loss(model), block(model)), batch)
            peaks.append(torch.accelerator.max_memory_allocated())
        assert peaks[1] < 0.6 * peaks[0]


class MLP(nn.Module):
    """`middle` stands between its two layers."""

    def __init__(self, middle=lambda self, x: x):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.middle = nn.Linear(16, INNER), nn.Linear(INNER, 16), middle
        self.convolution = nn.Conv1d(INNER, INNER, 3, padding=1)
        nn.init.zeros_(self.convolution.weight)
        self.norm = nn.BatchNorm1d(INNER)
        self.register_buffer("seen", torch.zeros(()))
        self.losses = []

    def forward(self, x):
        return self.down(self.middle(self, self.up(x).tanh()))


def with_router(self, x):
    return x * x.topk(1).values


def with_kept_loss(self, x):
    self.loss = x.square().mean()
    return x


class TestLeftAsItIs:
    def assert_is_left(self, make, cause, run=lambda mlp, x: mlp(x)):
        def outcome(block):
            mlp, x = make(), torch.randn(4, 64, 16, requires_grad=True)
            with block(mlp):
                result = run(mlp, x * 1)
            result.square().sum().backward()
            state = {"rng": torch.get_rng_state(), "losses": torch.tensor(len(mlp.losses))}
            return {"result": result, **gradients(mlp), **mlp.state_dict(), **state}

        with pytest.warns(RuntimeWarning, match=f"leaves \\w*MLP as it is, because {cause}"):
            left = outcome(chunked_mlp)
        assert_identical(left, outcome(contextlib.nullcontext))

    @pytest.mark.parametrize(
        ("middle", "cause"),
        [
            (lambda self, x: x.cumsum(1), "it mixes tokens"),
            (lambda self, x: x - x.mean(0), "it mixes tokens"),
            (lambda self, x: x / x.abs().amax(), "it mixes tokens"),
            (lambda self, x: x + self.convolution(x.mT).mT, "it mixes tokens"),
            (lambda self, x: self.norm(x.mT).mT, "it mixes tokens"),
            (lambda self, x: x + torch.arange(x.shape[1]).unsqueeze(1), "its results depend on"),
            (lambda self, x: x / x.shape[1], "its results depend on"),
            (lambda self, x: x * torch.rand_like(x), "it mixes tokens"),
            (lambda self, x: x.view(4, 64, -1).view(4, 64, INNER), "it fails on fewer tokens"),
            (lambda self, x: (self.seen.add_(1), x)[1], "it keeps state"),
            (lambda self, x: (self.losses.append(x.mean()), x)[1], "it keeps state"),
            (with_kept_loss, "it keeps state"),
            (with_router, "it chooses experts itself"),
        ],
    )
    def test_block_that_does_not_work_token_by_token(self, middle, cause):
        self.assert_is_left(lambda: MLP(middle), cause)

    def test_experts_with_a_capacity(self):
        def make():
            mlp = MLP(lambda self, x: x * (torch.arange(x.shape[1]) < self.capacity).unsqueeze(1))
            mlp.capacity = 40
            return mlp

        self.assert_is_left(make, "its experts have a capacity")

    def test_hook_inside(self):
        def make():
            mlp = MLP()
            mlp.up.register_forward_hook(lambda module, args, output: mlp.losses.append(output))
            return mlp

        self.assert_is_left(make, "a module inside it has hooks")

    def test_write_to_the_input(self):
        class WritingMLP(MLP):
            def forward(self, x):
                return super().forward(x.mul_(2))

        self.assert_is_left(WritingMLP, "it writes to its input")

    def test_compiled(self):
        def make():
            mlp = MLP()
            mlp.compile(backend="eager")
            return mlp

        self.assert_is_left(make, "it is compiled")

    def test_another_librarys_checkpoint(self):
        class Checkpoint(torch.autograd.Function):
            @staticmethod
            def forward(ctx, mlp, x):
                ctx.mlp, ctx.x, ctx.state = mlp, x.detach(), torch.get_rng_state()
                return mlp(x)

            @staticmethod
            def backward(ctx, gradient):
                torch.set_rng_state(ctx.state)
                with torch.enable_grad():
                    ctx.mlp(ctx.x.requires_grad_()).backward(gradient)
                return None, ctx.x.grad

        def make():
            return MLP(lambda self, x: functional.dropout(x))

        self.assert_is_left(make, "it runs inside a custom Function", Checkpoint.apply)

    def test_bad_model(self):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not str"):
            chunked_mlp("llama").__enter__()
        with pytest.raises(ValueError, match="DataParallel"):
            chunked_mlp(nn.DataParallel(MLP())).__enter__()


class TestModelIsAsItWas:
    @pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
    def test_after_an_error_in_a_chunk(self, error):
        def fail(self, x):
            if torch.is_grad_enabled():
                raise error
            return x

        mlp = MLP(fail).bfloat16()
        before, parameters = hooks_of(mlp), list(mlp.parameters())
        with pytest.raises(error), chunked_mlp(mlp), chunked_mlp(mlp):
            checkpoint(mlp, torch.randn(256, 16).bfloat16(), use_reentrant=False)
        assert hooks_of(mlp) == before
        assert list(map(id, mlp.parameters())) == list(map(id, parameters))

    def test_after_second_runs(self):
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        step(model)
        before = hooks_of(model)
        step(model, chunked_mlp(model), long_batch())
        assert hooks_of(model) == before

    def test_in_a_file_a_copy_and_another_thread(self):
        def most_tokens(model):
            with LogitsWatch(INNER) as watch:
                model(**long_batch())
            seen.append(watch.most_tokens)

        model, file, seen = llama(), io.BytesIO(), []
        with chunked_mlp(model):
            torch.save(model, file)
            most_tokens(copy.deepcopy(model))
            thread = threading.Thread(target=most_tokens, args=(model,))
            thread.start()
            thread.join()
        assert b"torch_storage_ext" not in file.getvalue()
        most_tokens(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        assert seen == [3 * LENGTH] * 3
