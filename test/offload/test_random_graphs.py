"""Random graphs of views, side branches, seen and unseen writes, against plain autograd."""

import random

import pytest
import torch

from offload_support import Plain, assert_identical, leaf, offloader_for

SIZE = 24


class Scribbles(torch.autograd.Function):
    """Its backward reads what it saved any number of times, and writes to it unseen."""

    @staticmethod
    def forward(ctx, a, b, reads):
        ctx.save_for_backward(b)
        ctx.reads = reads
        return a.clone()

    @staticmethod
    def backward(ctx, grad):
        for _ in range(ctx.reads):
            ctx.saved_tensors[0].data[0, 0] += 0.5
            grad = grad * ctx.saved_tensors[0].tanh()
        return grad, None, None


class Frees(torch.autograd.Function):
    """Its backward frees the storage that it saved. A later pass finds it empty, and fills it."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(b.contiguous().cos())
        return a.clone()

    @staticmethod
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        if saved.untyped_storage().nbytes() == 0:
            saved.untyped_storage().resize_(saved.nbytes)
            saved.data.fill_(0.5)
        grad = grad * saved
        saved.untyped_storage().resize_(0)
        return grad, None


# Each takes two SIZE x SIZE tensors and gives one.
OPS = [
    lambda a, b: a * b,
    lambda a, b: a @ b / SIZE,
    lambda a, b: a.tanh(),
    lambda a, b: a.sin() + b,
    lambda a, b: a + b,
    lambda a, b: a.t(),
    lambda a, b: a[3:4].expand(SIZE, SIZE),
    lambda a, b: a[:, 5:6].expand(SIZE, SIZE),
    lambda a, b: torch.cat([a, b])[1::2],
    lambda a, b: torch.cat([a, b], dim=1)[:, 7 : 7 + SIZE],
    lambda a, b: a.detach(),
    lambda a, b: (a + 1).relu_(),
    lambda a, b: (a + 1).mul_(b),
    lambda a, b: (a[2:9] * b[11:18]).sum() + a,
    lambda a, b: Scribbles.apply(a, b, 0),
    lambda a, b: Scribbles.apply(a, b, 2),
    Frees.apply,
]
UNSEEN_EDITS = [
    lambda a: a.data[2, 3].add_(1),
    lambda a: setattr(a, "data", a.data * 0.9 + 0.1),
    lambda a: setattr(a, "data", a.data.t()),
]
EDITS = [lambda a: a.mul_(0.5), lambda a: a[4:6].add_(1), lambda a: a.detach().neg_()]


def outcome(call, *args, **kwargs):
    """The result, or the kind of error, which is its text up to the details."""
    try:
        return call(*args, **kwargs)
    except RuntimeError as error:
        return str(error)[:60]


def run(seed, context, device):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [leaf(device, SIZE, SIZE) for _ in range(2)]
    live = [x + 0 for x in leaves]
    losses, log, side_branches = [], [], []
    for _ in range(3):
        with context:
            for _ in range(14):
                roll = choose.random()
                if roll < 0.04:
                    result = outcome(choose.choice(EDITS), choose.choice(live))
                    log.append(result if isinstance(result, str) else "edited")
                elif roll < 0.12:
                    choose.choice(UNSEEN_EDITS)(choose.choice(live))
                elif roll < 0.2:
                    side_branches.append(choose.choice(live).norm())
                elif roll < 0.3:
                    context.synchronize()
                else:
                    live.append(choose.choice(OPS)(choose.choice(live), choose.choice(live)))
                if len(live) > 3:
                    del live[choose.randrange(len(live) - 1)]
            losses.append((live[-1] * leaves[0]).sum())
    del live
    for loss in choose.choices(losses, k=4):
        if choose.random() < 0.7:
            context.synchronize()
        retain = choose.random() < 0.7
        log.append(
            outcome(torch.autograd.grad, loss, leaves, retain_graph=retain, materialize_grads=True)
        )
        if isinstance(log[-1], str):
            break  # A failed backward leaves the graph half freed.
    return log


@pytest.mark.parametrize(
    "settings",
    [{}, {"window_bytes": 5000}, {"keep_bytes": 8000, "host_bytes": 8000}],
    ids=str,
)
def test_random_graphs_match_plain_autograd(settings, device, tmp_path):
    offloader = offloader_for(device, tmp_path, **settings)
    gradients = errors = 0
    for seed in range(100):
        expected, actual = run(seed, Plain(), device), run(seed, offloader, device)
        for want, got in zip(expected, actual, strict=True):
            if isinstance(want, str) or isinstance(got, str):
                assert got == want, f"seed {seed}"
                errors += "gradient computation" in want
            else:
                assert_identical([g.cpu() for g in got], [w.cpu() for w in want])
                gradients += 1
    assert gradients > 100
    assert errors > 5
    assert offloader.stats.bytes_restored > 0
