"""The offloader is invisible: each program gives plain autograd's results and errors."""

import functools
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_storage_ext as tse
from offload_support import (
    Plain,
    assert_same_as_plain,
    chain,
    gradients,
    leaf,
    mlp,
    offloader_for,
    selective_cache_flag,
)

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def forward(context, model, device, synchronize=True):
    with context:
        loss = model(leaf(device, 32, 64)).square().sum()
    if synchronize:
        context.synchronize()
    return loss


@program
def one_step(context, device):
    model = mlp(device)
    forward(context, model, device).backward()
    return gradients(model)


@program
def backward_while_copies_are_in_flight(context, device):
    model = mlp(device, layers=8)
    forward(context, model, device, synchronize=False).backward()
    return gradients(model)


@program
def retained_graph(context, device):
    model = mlp(device)
    loss = forward(context, model, device)
    for _ in range(3):
        loss.backward(retain_graph=True)
        context.synchronize()
    return gradients(model)


@program
def double_backward(context, device):
    model, x = mlp(device), leaf(device, 32, 64)
    with context:
        loss = model(x).square().sum()
        context.synchronize()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        penalty = slope.square().sum()
    context.synchronize()
    penalty.backward()
    return [x.grad, *gradients(model)]


@program
def saved_tensors_read_twice(context, device):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * 2, x * 3)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * ctx.saved_tensors[1]

    x = leaf(device, 256)
    with context:
        loss = Twice.apply(x).sum()
    context.synchronize()
    loss.backward()
    return [x.grad]


@program
def two_blocks_and_backward_of_the_sum(context, device):
    model = mlp(device)
    (forward(context, model, device) + forward(context, model, device)).backward()
    return gradients(model)


@program
def two_blocks_and_backward_of_the_first(context, device):
    model = mlp(device)
    first, _second = forward(context, model, device), forward(context, model, device)
    first.backward()
    return gradients(model)


@program
def forward_with_no_backward_then_more_steps(context, device):
    model = mlp(device)
    forward(context, model, device)
    for _ in range(3):  # Also gradient accumulation.
        forward(context, model, device).backward()
    return gradients(model)


@program
def optimizer_steps(context, device):
    model = mlp(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        forward(context, model, device, synchronize=False).backward()
        optimizer.step()
    return list(model.parameters())


def checkpointed(context, device, reentrant, backward_inside):
    model, x = mlp(device, layers=4), leaf(device, 32, 64)
    with context:
        hidden = x
        for index in range(0, 8, 2):
            # The checkpoint saves a view.
            block = torch.nn.Sequential(model[index : index + 2], torch.nn.Dropout())
            hidden = checkpoint(block, (hidden + 1)[1:], use_reentrant=reentrant)
        loss = hidden.sum()
        context.synchronize()
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    return [x.grad, *gradients(model)]


@program
def reentrant_checkpoint(context, device):
    return checkpointed(context, device, reentrant=True, backward_inside=False)


@program
def reentrant_checkpoint_with_backward_inside(context, device):
    return checkpointed(context, device, reentrant=True, backward_inside=True)


@program
def nonreentrant_checkpoint(context, device):
    return checkpointed(context, device, reentrant=False, backward_inside=False)


@program
def nonreentrant_checkpoint_with_backward_inside(context, device):
    return checkpointed(context, device, reentrant=False, backward_inside=True)


@program
def autocast(context, device):
    model = mlp(device)
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = forward(context, model, device)
    context.synchronize()
    loss.backward()
    return gradients(model)


@program
def nested_blocks(context, device):
    model = mlp(device)
    with context:
        loss = forward(context, model, device) + model(leaf(device, 32, 64)).sum()
    context.synchronize()
    loss.backward()
    return gradients(model)


@program
def exception_in_the_block(context, device):
    x = leaf(device, 256)
    with pytest.raises(KeyError), context:  # noqa: PT012
        survivor = chain(x, 3)
        raise KeyError
    torch.func.grad(torch.sin)(torch.ones(()))  # Raises if any hooks are still set.
    context.synchronize()
    survivor.backward()
    return [x.grad]


@program
def backward_under_a_function_transform(context, device):
    x = leaf(device, 64)
    with context:
        y = x.exp().sin().cos()
    context.synchronize()

    def pull_back(vector):
        return torch.autograd.grad(y, x, vector, create_graph=True)[0].sum()

    return [torch.func.grad(pull_back)(torch.ones_like(x))]


@program
def backward_returns_the_saved_tensor_or_a_view_of_it(context, device):
    class Escape(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, as_view):
            ctx.as_view = as_view
            ctx.save_for_backward(x * 2)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            (saved,) = ctx.saved_tensors
            return saved.t() if ctx.as_view else saved, None

    leaves = [leaf(device, 32, 32) for _ in range(8)]
    with context:
        loss = sum(Escape.apply(x.sin().cos(), i % 2).sum() for i, x in enumerate(leaves))
    context.synchronize()
    loss.backward()
    return [x.grad for x in leaves]


@program
def threads_share_one_offloader(context, device):
    leaves = [leaf(device, 64, 64) for _ in range(4)]

    def work(x):
        for _ in range(5):
            with context:
                loss = chain(x, 8)
            loss.backward()

    threads = [threading.Thread(target=work, args=(x,)) for x in leaves]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [x.grad for x in leaves]


@program
def convolution_and_batch_norm(context, device):
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Conv2d(16, 8, 3)
    ).to(device)
    with context:
        loss = model(leaf(device, 4, 3, 48, 48)).square().sum()
    context.synchronize()
    loss.backward()
    return [*gradients(model), *model.buffers()]


@pytest.mark.parametrize("run", PROGRAMS)
def test_program_matches_plain_autograd(run, device, tmp_path):
    assert_same_as_plain(lambda context: run(context, device), offloader_for(device, tmp_path))


@pytest.mark.parametrize("run", PROGRAMS)
@pytest.mark.parametrize(
    "settings",
    [
        {"host_bytes": 0},
        {"host_bytes": 20_000, "window_bytes": 1},
        {"use_streams": False, "host_bytes": 20_000},
        {"pin_memory": False},
    ],
    ids=str,
)
def test_program_matches_under_other_accelerator_settings(run, settings, accelerator, tmp_path):
    offloader = offloader_for(accelerator, tmp_path, **settings)
    assert_same_as_plain(lambda context: run(context, accelerator), offloader)


def edit_then_drop(context, device):
    hidden = leaf(device, 256) * 2
    loss = hidden.sin().sum()
    hidden.add_(1)
    return loss


def edit_through_a_view(context, device):
    hidden = leaf(device, 256) * 2
    loss = hidden[:8].sin().sum()
    hidden[100:].add_(1)
    return loss


def edit_an_output(context, device):
    return leaf(device, 256).exp().mul_(2).sum()


def edit_after_the_storage_has_left(context, device):
    hidden = leaf(device, 256) * 2
    loss = hidden.sin().sum()
    hidden.data = torch.zeros(256, device=device)  # Keeps the version counter.
    context.synchronize()
    hidden.detach().add_(1)
    return loss


def edit_while_paused(context, device):
    with context.paused():
        return edit_then_drop(context, device)


def step_the_optimizer(context, device):
    model = mlp(device)
    loss = model(leaf(device, 32, 64)).sum()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss


EDITS = [
    edit_then_drop,
    edit_through_a_view,
    edit_an_output,
    edit_after_the_storage_has_left,
    edit_while_paused,
    step_the_optimizer,
]


@pytest.mark.parametrize("edit", EDITS)
def test_in_place_edit_before_backward_raises(edit, device, tmp_path):
    for context in (Plain(), offloader_for(device, tmp_path)):
        with context:
            loss = edit(context, device)
        context.synchronize()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_second_backward_raises_without_retain_graph(device, tmp_path):
    for context in (Plain(), offloader_for(device, tmp_path)):
        loss = forward(context, mlp(device), device)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, at a graph break.
@pytest.mark.parametrize("where", ["around", "around with a graph break", "inside"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_model_matches_plain_autograd(backend, where, device, tmp_path):
    def run(context):
        torch.compiler.reset()
        model, x = mlp(device, layers=2), leaf(device, 32, 64)

        def step(x):
            hidden = model(x)
            if where == "around with a graph break":
                hidden = torch.compiler.disable(torch.sin)(hidden)
            return model(hidden).square().sum()

        def step_inside(x):
            with context:
                return step(x)

        if where == "inside":
            loss = torch.compile(step_inside, backend=backend)(x)
        else:
            with context:
                loss = torch.compile(step, backend=backend, fullgraph=where == "around")(x)
        context.synchronize()
        loss.backward()
        return [x.grad, *gradients(model)]

    assert_same_as_plain(run, offloader_for(device, tmp_path))


def test_inductor_matches_plain_autograd(tmp_path):
    model = mlp("cpu", layers=2)
    compiled = torch.compile(model, fullgraph=True)

    def run(context):
        model.zero_grad()
        forward(context, compiled, "cpu").backward()
        return gradients(model)

    assert_same_as_plain(run, offloader_for("cpu", tmp_path))


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.detach.default:  # Autograd's own, as it unpacks.
            self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_dispatch_modes_see_none_of_the_offloaders_copies(device, tmp_path):
    logs = []
    for context in (Plain(), offloader_for(device, tmp_path)):
        model = mlp(device)
        with Log() as log:
            forward(context, model, device).backward()
        logs.append(log.ops)
    assert context.stats.bytes_restored > 0
    assert logs[0] == logs[1]


@pytest.mark.parametrize("budget", [False, True], ids=["offloader", "budget"])
def test_selective_checkpointing_matches_plain_autograd(budget, device, tmp_path):
    """A torch that has the flag passes the cache of matrix products through the hooks."""
    flag = selective_cache_flag(True)
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )

    def run(context):
        model, x = mlp(device), leaf(device, 32, 64)
        with context:
            loss = checkpoint(model, x + 1, use_reentrant=False, context_fn=contexts, **flag).sum()
        context.synchronize()
        loss.backward()
        return [x.grad, *gradients(model)]

    hooks = (
        tse.MemoryBudget(0, min_bytes=0, recompute=False)
        if budget
        else offloader_for(device, tmp_path)
    )
    assert_same_as_plain(run, hooks)
    assert hooks.stats.bytes_offloaded == (4 if flag else 1) * 32 * 64 * 4
