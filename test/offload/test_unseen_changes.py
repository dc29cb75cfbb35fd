"""Saved tensors that are exchanged, written to, freed or shared, with no version bump."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from offload_support import assert_same_as_plain, chain, leaf, offloader_for
from support import run_code

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def exchange(context, device, make, change, *, drop):
    x = leaf(device, 16, 16)
    with context:
        book = make(x)
        loss = (x.sin() @ book).sin().sum()
        change(book)
        if drop:
            del book
        loss = loss + chain(x, 3)
    context.synchronize()
    loss.backward()
    return [x.grad]


BOOKS = {
    "constant": lambda x: torch.randn(16, 16).to(x.device),
    "activation": lambda x: x * 2,
    "view": lambda x: (x * 2).t(),
}
CHANGES = {
    "new data": lambda book: setattr(book, "data", book.detach() * 0.9 + 0.1),
    "new layout": lambda book: setattr(book, "data", book.data.t()),
    "write": lambda book: book.data.mul_(0.9),
}


@pytest.mark.parametrize("drop", [False, True], ids=["held", "dropped"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("make", BOOKS.values(), ids=BOOKS)
def test_change_through_data_reaches_backward(make, change, drop, device, tmp_path):
    assert_same_as_plain(
        lambda context: exchange(context, device, make, change, drop=drop),
        offloader_for(device, tmp_path),
    )


@program
def new_data_for_an_ops_own_result(context, device):
    x = leaf(device, 64)
    with context:
        result = x.exp()
        loss = result.sum()
        result.data = torch.zeros(64, device=device)
    context.synchronize()
    loss.backward()
    return [x.grad]


@program
def new_data_between_two_saves(context, device):
    x, scale = leaf(device, 64), torch.full((64,), 2.0, device=device)
    with context:
        loss = (x.sin() * scale).sum()
        scale.data = scale + 1
        loss = loss + (x.cos() * scale).sum() + chain(x, 2)
    del scale
    context.synchronize()
    loss.backward()
    return [x.grad]


@program
def new_data_for_a_paused_tensor(context, device):
    x = leaf(device, 64)
    with context:
        hidden = x * 2
        with context.paused():
            loss = hidden.sin().sum()
        hidden.data = hidden.data.sign()
        loss = loss + chain(x, 2)
    context.synchronize()
    loss.backward()
    return [x.grad]


@program
def new_inner_tensor_for_a_wrapper(context, device):
    x = TwoTensor(torch.randn(64).to(device), torch.randn(64).to(device)).requires_grad_()
    with context:
        scale = TwoTensor(torch.ones(64, device=device), torch.ones(64, device=device))
        loss = (x.sin() * scale).sin().sum()
        scale.a = scale.a * 3
    del scale
    context.synchronize()
    loss.backward()
    return [x.grad.a, x.grad.b]


class UsesWorkspace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, workspace, reads):
        ctx.save_for_backward(workspace)
        ctx.reads = reads
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        for _ in range(ctx.reads):
            ctx.saved_tensors[0].data.add_(0.25)
            grad = grad * ctx.saved_tensors[0]
        return grad, None, None


@pytest.mark.parametrize("reads", [(1,) * 6, (0, 3, 0, 1, 2, 0)])
@pytest.mark.parametrize("settled", [True, False], ids=["away", "in flight"])
def test_backwards_writes_to_a_workspace_last(reads, settled, device, tmp_path):
    def run(context):
        x = hidden = leaf(device, 64)
        with context:
            workspace = torch.ones(64, device=device)
            for count in reads:
                hidden = UsesWorkspace.apply(hidden.sin(), workspace, count)
            del workspace
            loss = chain(hidden, 1)
        for _ in range(3):
            if settled:
                context.synchronize()
            loss.backward(retain_graph=True)
        return [x.grad]

    assert_same_as_plain(run, offloader_for(device, tmp_path))


@program
def write_through_a_node_between_passes(context, device):
    x = leaf(device, 64)
    with context:
        y = (x * 2).sin()
    context.synchronize()
    y.grad_fn._saved_self.data.add_(1)
    context.synchronize()
    y.sum().backward()
    return [x.grad]


@program
def write_from_a_hook_on_a_built_in_node(context, device):
    x = leaf(device, 64)
    with context:
        y = (x * 2).sin()
        loss = chain(y, 2)
    node = y.grad_fn

    def write(grads):
        node._saved_self.data.add_(1)

    handle = node.register_prehook(write)
    del y
    for _ in range(2):
        context.synchronize()
        loss.backward(retain_graph=True)
    handle.remove()
    return [x.grad]


@pytest.mark.parametrize("run", PROGRAMS)
def test_program_matches_plain_autograd(run, device, tmp_path):
    assert_same_as_plain(lambda context: run(context, device), offloader_for(device, tmp_path))


def test_backward_may_free_or_share_a_storage_whose_write_is_in_flight(tmp_path):
    run_code(
        f"""
        import torch, torch_storage_ext as tse

        class Takes(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, large, act):
                ctx.save_for_backward(large)
                ctx.act = act
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                (large,) = ctx.saved_tensors
                grad = grad * large[-1]
                ctx.act(large.untyped_storage())
                return grad, None, None

        offloader = tse.ActivationOffloader(directory={str(tmp_path)!r}, window_bytes=1 << 30)
        resize = torch.UntypedStorage.resize_
        for act in lambda s: resize(s, 0), lambda s: s.share_memory_(), lambda s: resize(s, 2**27):
            for _ in range(2):
                x, large = torch.ones((), requires_grad=True), torch.full((1 << 24,), 3.0)
                with offloader:
                    loss = Takes.apply(x, large, act)
                    del large
                loss.backward()
                offloader.synchronize()
                assert x.grad == 3
        assert offloader.stats.bytes_offloaded == 6 << 26 > offloader.stats.bytes_restored
        """
    )
