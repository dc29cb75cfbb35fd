"""Checkpointed regions run again only if they must. The oracle is the program with no budget."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint as checkpointing

import torch_storage_ext as tse
from budget_support import (
    Counted,
    assert_same_at_every_limit,
    dropping_budget,
    needs_replay,
    results_of,
)
from offload_support import (
    Plain,
    assert_identical,
    bytes_in_use,
    gradients,
    leaf,
    mlp,
    no_cycle_collector,
    selective_cache_flag,
)

checkpoint = functools.partial(checkpointing.checkpoint, use_reentrant=False)


def train(context, layer, device, call=checkpoint, between=lambda: None):
    """Three regions of one layer. Returns the input's gradient."""
    x = leaf(device, 32, 64)
    with context:
        hidden = x * 1
        for _ in range(3):
            hidden = call(layer, hidden)
        loss = hidden.sin().sum()
        del hidden
    between()
    loss.backward()
    return x.grad


def selective(layer, x):
    contexts = functools.partial(
        checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    return checkpoint(layer, x, context_fn=contexts, **selective_cache_flag(False))


class Square(torch.autograd.Function):
    """Its backward writes over what it saved, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x * 2)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(grad).clone()


CALLS = {
    "direct": checkpoint,
    "nested": lambda layer, x: checkpoint(lambda x: checkpoint(layer, x.sin()).tanh(), x),
    "selective": selective,
    "dropout": lambda layer, x: checkpoint(lambda x: F.dropout(layer(x), 0.3), x),
    "custom function": lambda layer, x: checkpoint(lambda x: Square.apply(layer(x)), x),
    "no determinism check": functools.partial(checkpoint, determinism_check="none"),
    "no generators": functools.partial(checkpoint, preserve_rng_state=False),
    "autocast": lambda layer, x: torch.autocast(x.device.type, torch.bfloat16)(checkpoint)(
        layer, x
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_region_runs_once_if_all_fits_and_twice_at_limit_0(name, device):
    def program(context):
        model = mlp(device)
        layer = Counted(model)
        found = [train(context, layer, device, CALLS[name]), *gradients(model)]
        runs.append(layer.runs)
        return found

    runs = []
    assert_same_at_every_limit(program, device)
    assert runs[1:3] == [3, 3]
    assert runs[3:] == [runs[0]] * 4
    assert runs[0] >= 6


def test_checkpoint_wrapper_runs_its_module_once(device):
    model, runs = mlp(device), []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    train(tse.MemoryBudget(), checkpoint_wrapper(model), device, call=lambda layer, x: layer(x))
    assert len(runs) == 3


@pytest.mark.parametrize(
    ("make_context", "call"),
    [
        (tse.MemoryBudget, functools.partial(checkpoint, use_reentrant=True)),
        (functools.partial(tse.MemoryBudget, recompute=False), checkpoint),
        (tse.ActivationOffloader, checkpoint),
    ],
    ids=["reentrant", "recompute=False", "offloader"],
)
def test_these_regions_are_left_to_torch(make_context, call, device):
    def program(context):
        layer = Counted(mlp(device))
        return [train(context, layer, device, call), torch.tensor(layer.runs)]

    assert_identical(results_of(program, make_context()), results_of(program, Plain()))


class Stateful(nn.Module):
    def __init__(self, device, effect):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)
        self.register_buffer("count", torch.zeros(64))
        self.generator = torch.Generator().manual_seed(1)
        self.effect = effect
        self.to(device)

    def forward(self, x):
        return self.effect(self, self.linear(x)).tanh()


def counts_in_place(module, x):
    module.count += (x > 0).sum(0)
    return x


def counts_through_data(module, x):
    module.count.data.add_(1)
    return x


def replaces_a_buffer(module, x):
    module.count = module.count + x.detach().mean(0)
    return x


def replaces_the_data(module, x):
    module.count.data = module.count.data + 1
    return x + module.count


def draws_from_its_own_generator(module, x):
    return x * torch.rand(64, generator=module.generator).to(x.device)


def batch_norm(module, x):
    return module.norm(x)


@pytest.mark.parametrize(
    "effect",
    [
        batch_norm,
        counts_in_place,
        counts_through_data,
        replaces_a_buffer,
        replaces_the_data,
        draws_from_its_own_generator,
    ],
)
def test_trace_that_a_second_run_leaves_is_left_at_every_limit(effect, device):
    def program(context):
        module = Stateful(device, effect)
        found = train(context, module, device)
        return [found, *module.buffers(), module.generator.get_state()]

    assert_same_at_every_limit(program, device)


def test_second_run_that_draws_new_numbers_happens_at_every_limit(device):
    call = functools.partial(checkpoint, preserve_rng_state=False)

    def program(context):
        return [train(context, lambda x: F.dropout(x.sin(), 0.5).cos(), device, call)]

    assert_same_at_every_limit(program, device)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer[0].bias.detach().add_(1),
        lambda layer: layer[0].weight.data.mul_(0.5),
        lambda layer: setattr(layer[0].weight, "data", layer[0].weight.data * 2),
        lambda layer: setattr(layer[0], "bias", nn.Parameter(layer[0].bias.detach() + 1)),
    ],
    ids=["in place", "through data", "new data", "new parameter"],
)
def test_second_run_sees_a_write_between_the_passes_at_every_limit(write, device):
    def program(context):
        layer = mlp(device)
        return [train(context, layer, device, between=lambda: write(layer))]

    assert_same_at_every_limit(program, device)


def test_second_run_under_other_settings_happens_at_every_limit():
    def program(context):
        def layer(x):
            return x.sin() * (2 if torch.backends.cuda.flash_sdp_enabled() else 3) * x

        x = leaf("cpu", 32, 64)
        with context, sdpa_kernel(SDPBackend.MATH):
            loss = checkpoint(layer, x).sum()
        loss.backward()
        return [x.grad]

    assert_same_at_every_limit(program, "cpu")


@pytest.mark.parametrize("name", ["direct", "nested", "custom function"])
def test_graph_that_is_retained_and_differentiated_twice(name, device):
    def program(context):
        model, x = mlp(device), leaf(device, 32, 64)
        with context:
            loss = CALLS[name](model, x * 1).sin().sum()
        loss.backward(retain_graph=True)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        first.square().sum().backward()
        return [first, x.grad, *gradients(model)]

    assert_same_at_every_limit(program, device)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own.
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_region_with_a_compiled_layer_inside_runs_once(backend):
    torch.compiler.reset()
    model, runs = mlp("cpu", layers=1), []
    compiled = torch.compile(model, backend=backend)

    def program(context):
        model.zero_grad()
        layer = Counted(compiled)
        found = [train(context, layer, "cpu"), *gradients(model)]
        runs.append(layer.runs)
        return found

    assert_same_at_every_limit(program, "cpu")
    assert runs == [6, 3, 3, 6, 6, 6, 6]
    torch.compiler.reset()


@needs_replay
def test_a_backward_pass_inside_the_block_sees_a_second_run_as_one_outside_does(device):
    """An accelerator's autograd thread then inherits the observer."""

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    def recomputed_bytes(inside):
        budget, x = dropping_budget(device), leaf(device, 32, 64)
        with budget:
            loss = checkpoint(lambda x: Double.apply(x).exp().sin().sin().sin(), x * 1).sum()
        with budget if inside else Plain():
            loss.backward()
        return budget.stats.bytes_recomputed

    assert recomputed_bytes(False) == recomputed_bytes(True) == recomputed_bytes(False)


def test_other_threads_and_later_code_see_torch_as_it_was(device):
    before, layer = dict(vars(checkpointing)), Counted(mlp(device))
    with tse.MemoryBudget():
        thread = threading.Thread(target=train, args=(Plain(), layer, device))
        thread.start()
        thread.join()
    assert layer.runs == 6
    with pytest.raises(ZeroDivisionError):
        train(tse.MemoryBudget(), lambda x: x.sin() + 1 // 0, device)
    assert vars(checkpointing) == before


@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize("backward", [False, True])
def test_graph_takes_its_regions_with_it(limit, backward, device):
    budget, model, x = tse.MemoryBudget(limit), mlp(device, width=256), leaf(device, 128, 256)
    with no_cycle_collector():
        before = bytes_in_use(device)
        with budget:
            loss = checkpoint(model, checkpoint(model, x * 2)).sum()
        if backward:
            # A device's autograd thread would hold the gradient for a moment after the call.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(loss, x, retain_graph=True)
        del loss
        budget.synchronize()
        assert bytes_in_use(device) == before
