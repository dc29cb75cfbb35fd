"""A budget beside the rest of torch: each program gives plain autograd's results."""

import functools
import threading

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_storage_ext as tse
from budget_support import (
    REPLAYS_OPS,
    anchor,
    assert_recomputed_as_plain,
    dropping_budget,
    finish,
    needs_replay,
    results_of,
)
from offload import test_accelerator, test_autograd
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
from sim_device import graphs

UNIT = 32 * 64 * 4
# These save only what custom Functions have been given, or what no recipe can give.
NOT_RECOMPUTED = {
    "saved_tensors_read_twice",
    "reentrant_checkpoint",
    "reentrant_checkpoint_with_backward_inside",
    "restored_for_one_stream_and_used_on_another",
    "prefetch_that_is_never_used",
    "layers_on_two_streams",  # Nothing is dropped once saves have come from two streams.
}


def check_program(run, device, directory):
    program = functools.partial(run, device=device)
    expected = results_of(program, Plain())
    dropping = dropping_budget(device)
    offloading = dropping_budget(device, offload=True, directory=directory)
    for budget in (dropping, offloading):
        assert_identical(results_of(program, budget), expected)
    assert dropping.stats.bytes_recomputed > 0 or run.__name__ in NOT_RECOMPUTED or not REPLAYS_OPS
    assert offloading.stats.bytes_recomputed + offloading.stats.bytes_offloaded > 0


@pytest.mark.parametrize("run", test_autograd.PROGRAMS)
def test_offloaders_program_matches_plain_autograd(run, device, tmp_path):
    check_program(run, device, tmp_path)


@pytest.mark.parametrize("run", test_accelerator.PROGRAMS)
def test_offloaders_stream_program_matches_plain_autograd(run, accelerator, tmp_path):
    check_program(run, accelerator, tmp_path)


@pytest.mark.parametrize("edit", test_autograd.EDITS)
def test_in_place_edit_before_backward_raises_as_in_plain_autograd(edit, device):
    with dropping_budget(device) as budget:
        loss = edit(budget, device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_input_from_another_stream_is_not_reused_under_a_replay(accelerator):
    def program(context):
        side, x = torch.Stream(accelerator), leaf(accelerator, 32, 64)
        with test_accelerator.on_stream(side):
            batch = torch.ones(32, 64, device=accelerator, requires_grad=True)
        with context:
            loss = finish(x + batch)
        side.wait_stream(torch.accelerator.current_stream())  # Plain autograd is done with it.
        del batch
        loss.backward()
        with side:
            torch.zeros(32, 64, device=accelerator)
        torch.accelerator.synchronize()
        return [x.grad]

    assert_recomputed_as_plain(program, accelerator)


def around_layers(device, wrap, enclose=Plain):
    """Calls each layer through `wrap`, with plain ops between the layers."""

    def program(context):
        model, x = mlp(device), leaf(device, 32, 64)
        layers = [wrap(model[index : index + 2]) for index in range(0, 6, 2)]
        with enclose(), context:
            hidden = x
            for layer in layers:
                hidden = (anchor(layer(hidden)).tanh() * 2).sin()
            loss = hidden.sum()
        loss.backward()
        return [x.grad, *gradients(model)]

    return program


def checkpointing(**settings):
    return lambda layer: functools.partial(checkpoint, layer, **settings)


def selectively():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


WRAPS = {
    "reentrant checkpoint": checkpointing(use_reentrant=True),
    "checkpoint": checkpointing(use_reentrant=False),
    "selective checkpoint": checkpointing(
        use_reentrant=False, context_fn=selectively, **selective_cache_flag(False)
    ),
    "compile": lambda layer: torch.compile(layer, backend="aot_eager"),
    "vmap": torch.vmap,
    "wrapper subclass": lambda layer: lambda x: Unwrap.apply(layer(Wrap.apply(x))),
    "save_on_cpu": lambda layer: lambda x: within(torch.autograd.graph.save_on_cpu(), layer, x),
    "dispatch mode": lambda layer: lambda x: within(test_autograd.Log(), layer, x),
    "function mode": lambda layer: lambda x: within(x.device, layer, x),
    "forward mode": lambda layer: lambda x: with_a_tangent(layer, x),
}


def within(context, layer, x):
    with context:
        return layer(x)


def with_a_tangent(layer, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x * 2))))


class Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return TwoTensor(x.clone(), x.clone())

    @staticmethod
    def backward(ctx, grad):
        return grad.a if isinstance(grad, TwoTensor) else grad


class Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.a.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own.
@pytest.mark.parametrize("name", WRAPS)
def test_ops_between_wrapped_layers_are_recomputed(name, device):
    def program(context):
        found = around_layers(device, WRAPS[name])(context)
        return [each.a if isinstance(each, TwoTensor) else each for each in found]

    assert_recomputed_as_plain(program, device, 3 * UNIT)


@needs_replay
def test_dispatch_mode_in_backward_sees_no_replay(device):
    logs = []
    for context in (Plain(), dropping_budget(device)):
        with context:
            loss = finish(mlp(device)(leaf(device, 32, 64)))
        with test_autograd.Log() as log:
            loss.backward()
        logs.append(log.ops)
    assert context.stats.bytes_recomputed > 0
    assert logs[0] == logs[1]


@pytest.mark.parametrize("backward_under_autocast", [False, True])
def test_casts_of_weights_are_recomputed_for_two_backward_passes(backward_under_autocast, device):
    def program(context):
        model, x = mlp(device, width=256), leaf(device, 2, 256)
        with context, torch.autocast(device, dtype=torch.bfloat16):
            loss = model(x).float().square().sum()
        with torch.autocast(device, dtype=torch.bfloat16, enabled=backward_under_autocast):
            loss.backward(retain_graph=True)
            loss.backward()
        return [x.grad, *gradients(model)]

    assert_recomputed_as_plain(program, device, 2 * 3 * 256 * 256 * 2)


@needs_replay
def test_profiler_shows_replays_and_may_start_inside_the_block():
    profiler = torch.profiler.profile(record_shapes=True, acc_events=True)

    def program(context):
        x = leaf("cpu", 32, 64)
        with context:
            loss = finish(x * 2)
            profiler.start()
            with torch.profiler.record_function("layer"):
                loss = loss + finish(x * 3)
        loss.backward()
        profiler.stop()
        return [x.grad]

    assert_recomputed_as_plain(program, "cpu", 2 * UNIT)
    assert [event.name for event in profiler.events()].count("torch_storage_ext::recompute") == 2


SCRIPT = """
def layer(x, mean, variance):
    dims = [0]
    total = (x * 2).sum(dims, keepdim=True).sin()
    dims[0] = 1
    normed = x + torch.native_batch_norm(x * 3, None, None, mean, variance, True, 0.1, 1e-5)[0]
    return x * (x + 1).mul_(2).sin() + normed.sin() + total + x.sum(dims, keepdim=True)
"""


def test_torchscript_ops_are_recomputed():
    def program(context):
        x, statistics = leaf("cpu", 64, 64), [torch.zeros(64), torch.ones(64)]
        with context, torch.jit.optimized_execution(False):
            loss = torch.jit.CompilationUnit(SCRIPT).layer(x, *statistics).sum()
        loss.backward()
        return [x.grad, *statistics]

    assert_recomputed_as_plain(program, "cpu", 3 * 64 * 64 * 4)


def test_backward_may_run_on_other_threads_at_once(device):
    def program(context):
        x, found = leaf(device, 32, 64), [None] * 4
        with context:
            loss = finish(mlp(device, layers=6)(x))

        def work(index):
            (found[index],) = torch.autograd.grad(loss, x, retain_graph=True)

        threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return found

    assert_recomputed_as_plain(program, device)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        raise KeyError("from forward")


@pytest.mark.parametrize("earlier_ops", [0, 1])
@pytest.mark.parametrize(
    ("call", "error"), [(Fails.apply, KeyError), (lambda x: x @ x, RuntimeError)]
)
def test_failed_call_raises_its_own_error_and_the_block_goes_on(call, error, earlier_ops, device):
    def program(context):
        x = leaf(device, 32, 64)
        with context:
            loss = finish(*[x * 2] * earlier_ops)
            with pytest.raises(error):
                call(x)
            loss = loss + finish(x * 3)
        loss.backward()
        return [x.grad]

    assert_recomputed_as_plain(program, device)


@pytest.mark.parametrize("backward", [False, True])
@needs_replay
def test_graph_takes_its_recipes_and_their_copies_with_it(backward, device):
    budget, model, x = dropping_budget(device), mlp(device, width=256), leaf(device, 128, 256)
    with no_cycle_collector():
        before = bytes_in_use(device)
        with budget:
            loss = finish(model(x))
            model[0].weight.data.add_(0)
        assert bytes_in_use(device) > before
        if backward:
            # A device's autograd thread would hold the gradient for a moment after the call.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(loss, x, retain_graph=True)
            assert budget.stats.bytes_recomputed > 0
        del loss
        assert bytes_in_use(device) == before


@pytest.mark.parametrize("after_the_block", [False, True])
def test_only_what_cuda_graphs_watch_is_taken_for_theirs(after_the_block, device, tmp_path):
    """Their outputs are known by a weak reference, and the recorder holds such references too."""
    from torch._inductor.cudagraph_trees import StorageWeakRefWrapper

    budget = dropping_budget(device, offload=True, directory=tmp_path)
    x = leaf(device, 32, 64)
    with budget:
        watched, other = anchor(x), anchor(x)
        reference = StorageWeakRefWrapper(watched)
        derived = other * 2  # Its recipe outlives the block.
        loss = finish(
            derived, *(checkpoint(anchor, y, use_reentrant=True) for y in (watched, other))
        )
        if not after_the_block:
            del watched, other
            budget.synchronize()
    watched = other = None
    budget.synchronize()
    assert not reference.ref.expired()
    assert budget.stats.bytes_kept["not owned"] == UNIT
    loss.backward()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="only CUDA can say that it is capturing")
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_budget_works_before_during_and_after_a_graphs_capture(accelerator):
    def step(context, x):
        x.grad = None
        with context:
            loss = x.sin().exp().cos().sum()
        loss.backward()

    def train(context):
        torch.manual_seed(0)
        x, module = leaf(accelerator, 256, 256), torch.get_device_module(accelerator)
        step(context, x)
        if accelerator == "sim":  # It runs the work as it captures it.
            with graphs.capture():
                step(context, x)
        else:
            graph = getattr(module, f"{accelerator.upper()}Graph")()
            with module.graph(graph):
                step(context, x)
            graph.replay()
        torch.accelerator.synchronize()
        captured = x.grad.cpu()
        step(context, x)
        return captured, x.grad.cpu()

    assert_identical(train(tse.MemoryBudget()), train(Plain()))
