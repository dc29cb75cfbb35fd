"""A region stays only if a second run would leave no trace, and it knows why it did not."""

import contextlib
import functools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as checkpointing

import torch_storage_ext as tse
from budget_support import Counted, assert_same_at_every_limit, needs_replay, results_of
from offload_support import Plain, assert_identical, leaf, mlp

pytestmark = pytest.mark.filterwarnings("ignore:A new MemoryBudget is being made")
checkpoint = functools.partial(checkpointing.checkpoint, use_reentrant=False)
# The numbers of Note [When a region may stay].


def forward(context, function, x, **options):
    with context:
        return checkpoint(function, x * 1, **options).sin().sum()


def runs_with_memory_to_spare(function, device, between=lambda: None, **options):
    counted = Counted(function)
    loss = forward(tse.MemoryBudget(), counted, leaf(device, 32, 64), **options)
    between()
    loss.backward()
    return counted.runs


class Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, old, new):
        return 0.9 * old + 0.1 * new


def with_a_buffer(mean):
    module = nn.Module()
    module.register_buffer("mean", mean)
    return module


UPDATES = {
    "ops": lambda old, h: 0.9 * old + 0.1 * h.detach().mean(0),
    "detached": lambda old, h: (0.9 * old + 0.1 * h.mean(0)).detach(),
    "custom function": lambda old, h: Blend.apply(old, h.detach().mean(0)),
    "without the old one": lambda old, h: h.detach()[0],
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("holder", [with_a_buffer, types.SimpleNamespace], ids=["buffer", "other"])
def test_rebound_tensor_ends_the_same_whoever_holds_the_old_one(holder, update, device):
    def program(context):
        state, olds = holder(mean=torch.ones(64, device=device)), []

        def layer(h):
            olds.append(state.mean)
            state.mean = update(state.mean, h)
            return (h * state.mean).tanh()

        x = leaf(device, 32, 64)
        forward(context, layer, x).add(forward(context, layer, x + 1)).backward()
        return [x.grad, state.mean]

    assert_same_at_every_limit(program, device)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own.
def test_buffer_that_a_compiled_layer_rebinds_ends_the_same():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Buffer(torch.ones(64))

        def forward(self, h):
            self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
            return h * self.mean

    def program(context):
        layer.mean, x = torch.ones(64), leaf("cpu", 32, 64)
        state = layer.state_dict()
        forward(context, lambda h: compiled(h).tanh(), x).backward()
        return [x.grad, layer.mean, *state.values()]

    layer = Layer()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same_at_every_limit(program, "cpu")
    torch.compiler.reset()


def test_result_that_is_also_stored_counts_as_a_trace(device):
    def layer(h):
        states.append(h.sin())
        return states[-1], h.cos()

    states, x = [], leaf(device, 32, 64)
    with tse.MemoryBudget():
        loss = sum(checkpoint(layer, x)).sum()
    loss.backward()
    assert len(states) == 2


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_tensor_that_is_replaced_between_the_passes_while_others_hold_it(kind, device):
    def program(context):
        module, x = nn.Module(), leaf(device, 32, 64)
        module.shift = old = kind(torch.ones(64, device=device))
        loss = forward(context, lambda h: (h + module.shift).tanh(), x)
        module.shift = kind(old.detach() * 2)
        loss.backward()
        return [x.grad, old]

    assert_same_at_every_limit(program, device)


class KeepsOnItsContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.kept = [mask, x.detach() + 1]
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept[0], None


def early_result(h):
    result = h.sin()
    h.cos()
    return result


@pytest.mark.parametrize("early_stop", [True, False])
@pytest.mark.parametrize(
    ("layer", "pick"),
    [
        (early_result, lambda result: result),
        (lambda h: {"pair": (h.sin(), [h.cos()])}, lambda result: result["pair"][0]),
        (lambda h: KeepsOnItsContext.apply(h, h > 0).tanh(), lambda result: result),
    ],
    ids=["tensor", "containers", "ctx"],
)
def test_what_results_and_contexts_hold_is_no_trace(layer, pick, early_stop, device):
    counted = Counted(layer)
    with tse.MemoryBudget(), checkpointing.set_checkpoint_early_stop(early_stop):
        loss = pick(checkpoint(counted, leaf(device, 32, 64))).sum()
    loss.backward()
    assert counted.runs == 1


DRAWS = {
    "random": random.random,
    "random's spare normal": random.gauss,
    "numpy": np.random.rand,
    "numpy's spare normal": np.random.randn,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_global_generators_of_python_and_numpy_end_the_same(draw):
    draw = functools.partial(draw, 0, 1) if draw is random.gauss else draw

    def program(context):
        random.seed(0), np.random.seed(0), draw()
        x = leaf("cpu", 32, 64)
        forward(context, lambda h: (h * draw()).tanh(), x).backward()
        return [x.grad, torch.tensor(draw())]

    assert_same_at_every_limit(program, "cpu")


@pytest.mark.sim
def test_generator_of_another_device_ends_the_same():
    def program(context):
        x = leaf("sim:0", 32, 64)
        forward(context, lambda h: (h * torch.rand((), device="sim:1").item()).tanh(), x).backward()
        return [x.grad, torch.rand(4, device="sim:1")]

    assert_same_at_every_limit(program, "sim")


@pytest.mark.sim
def test_region_that_stays_sets_its_devices_generator_as_a_second_run_does(monkeypatch):
    """On CUDA, that is what makes cuDNN's recurrent dropout draw a new seed."""

    def spy_on(generator):
        def set_state(state):
            were_set.add(generator.device.index)
            generator.set_state(state)

        return types.SimpleNamespace(get_state=generator.get_state, set_state=set_state)

    were_set = set()
    monkeypatch.setattr(
        torch.sim, "default_generators", [*map(spy_on, torch.sim.default_generators)]
    )
    assert runs_with_memory_to_spare(torch.sin, "sim:1", between=were_set.clear) == 1
    assert were_set == {1}


@pytest.mark.parametrize("where", ["in a region", "beside a region", "beside dropout"])
def test_recurrent_dropout_is_the_same_in_later_steps(where, accelerator):
    def program(context):
        rnn, x = nn.RNN(8, 8, 2, dropout=0.5).to(accelerator), leaf(accelerator, 3, 2, 8)
        layer = {
            "in a region": lambda: checkpoint(lambda h: rnn(h)[0], x),
            "beside a region": lambda: checkpoint(torch.sin, rnn(x)[0]),
            "beside dropout": lambda: F.dropout(rnn(x)[0].sin()),
        }[where]
        for _ in range(3):
            with context:
                loss = layer().sin().sum()
            loss.backward()
        return [x.grad]

    assert_same_at_every_limit(program, accelerator)


@contextlib.contextmanager
def flipped(owner, name):
    setattr(owner, name, not getattr(owner, name))
    try:
        yield
    finally:
        setattr(owner, name, not getattr(owner, name))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cuda.matmul, "allow_tf32"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    ],
    ids=["cudnn tf32", "cudnn benchmark", "matmul tf32", "matmul reduction"],
)
def test_region_runs_again_under_other_settings_of_cudas_libraries(owner, name, device):
    with contextlib.ExitStack() as stack:
        between = functools.partial(stack.enter_context, flipped(owner, name))
        assert runs_with_memory_to_spare(torch.sin, device, between) == 2


@pytest.fixture
def kernels():
    """Two ops that take writable addresses of all their arguments, as most extensions do."""

    def kernel(x, table):
        with torch._C._AutoDispatchBelowADInplaceOrView():  # As in an op with a derivative.
            table.data_ptr()
        return x.clone()

    def writer(table):
        table.data_ptr()

    with torch.library._scoped_library("traces", "DEF") as library:
        library.define("read(Tensor x, Tensor table) -> Tensor")
        library.define("write(Tensor(a!) table) -> ()")
        library.impl("read", kernel, "CompositeExplicitAutograd")
        library.impl("write", writer, "CompositeExplicitAutograd")
        yield torch.ops.traces


class CallsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, call):
        ctx.call = call
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.call(grad)
        return grad, None


@needs_replay
@pytest.mark.parametrize(("writes", "runs"), [(False, 1), (True, 2)])
def test_kernel_in_backward_writes_only_what_it_declares(writes, runs, kernels, device):
    table = torch.ones(64, device=device)

    def call(grad):
        return kernels.write(table.data) if writes else kernels.read(grad, table)

    def layer(h):
        return CallsInBackward.apply((h + table).tanh(), call)

    assert runs_with_memory_to_spare(layer, device) == runs


@needs_replay
def test_kernel_that_reads_after_the_block_costs_a_second_run_in_one_step_at_most(kernels, device):
    table = torch.ones(64, device=device)
    for _ in range(2):
        runs = runs_with_memory_to_spare(
            lambda h: (h + table).tanh(), device, between=lambda: kernels.read(table, table)
        )
    assert runs == 1


def rebinds(module):
    def layer(h):
        module.last = h * 2
        return h.tanh()

    return layer


@pytest.mark.parametrize(
    ("make", "between", "expected"),
    [
        (lambda norm: torch.tanh, id, "Every activation stayed"),
        (lambda norm: norm, id, "at add: they write to a tensor from outside, as batch"),
        (
            lambda norm: norm.eval(),
            lambda norm: norm.bias.detach().add_(1),
            "was changed or replaced",
        ),
        (lambda norm: lambda h: h.sin() * random.random(), id, "they draw"),
        (lambda norm: torch.tanh, lambda _: torch.set_flush_denormal(True), "other settings"),
        (rebinds, id, "they store a tensor"),
    ],
)
def test_the_report_says_why_a_region_ran_again(make, between, expected):
    budget, norm = tse.MemoryBudget(min_bytes=0), nn.BatchNorm1d(64)
    try:
        loss = forward(budget, make(norm), leaf("cpu", 32, 64))
        between(norm)
        loss.backward()
    finally:
        torch.set_flush_denormal(False)
    text = " ".join(str(budget.report()).split())
    assert expected in text
    assert ("1 of 1 regions ran again" in text) != ("Every activation stayed" in text)


@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("is_frozen", [False, True], ids=["trained", "frozen"])
def test_weight_may_be_swapped_while_a_regions_graph_is_alive(is_frozen, name, limit, device):
    def program(context):
        model, x = mlp(device, layers=1).requires_grad_(not is_frozen), leaf(device, 32, 64)
        loss = forward(context, lambda h: checkpoint(model, h.sin()).tanh(), x)
        old = getattr(model[0], name)
        torch.utils.swap_tensors(old, nn.Parameter(old.detach() * 2, not is_frozen))
        return torch.autograd.grad(loss, x)

    assert_identical(results_of(program, tse.MemoryBudget(limit)), results_of(program, Plain()))


@pytest.mark.parametrize("effect", [lambda norm, h: norm(h), lambda norm, h: h * random.random()])
def test_trace_of_one_nested_region_makes_its_neighbours_run_the_outer_one(effect, device):
    def program(context):
        norm, x = nn.BatchNorm1d(64).to(device), leaf(device, 32, 64)
        random.seed(0)

        def outer(h):
            h = checkpoint(torch.sin, h)
            return checkpoint(torch.sin, checkpoint(lambda h: effect(norm, h).tanh(), h))

        forward(context, outer, x).backward()
        return [x.grad, *norm.buffers(), torch.tensor(random.random())]

    assert_same_at_every_limit(program, device)


def test_write_to_what_only_a_nested_region_read_is_seen_by_the_outer_one(device):
    def program(context):
        shift, x = torch.ones(64, device=device), leaf(device, 32, 64)
        loss = forward(context, lambda h: checkpoint(lambda h: h + shift, h).tanh(), x)
        shift.add_(1)
        loss.backward()
        return [x.grad]

    assert_same_at_every_limit(program, device)
