"""Random programs under random limits, against plain autograd. An error is a failure too."""

import contextlib
import ctypes
import os
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from budget_support import REPLAYS_OPS
from offload_support import Plain, assert_identical, leaf

SIDE = 36
UNIT = SIDE * SIDE * 4


class FusedKernel(torch.autograd.Function):
    """Overwrites its argument in forward, and again in backward, as Liger's kernels do."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(0.5)
        ctx.save_for_backward(x)
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].data.cos_()


class Doubling(torch.Tensor):
    """A subclass whose sine differs from a plain tensor's."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is torch.Tensor.sin else result


class ReadsTheObject(torch.autograd.Function):
    """Its gradient depends on the class, the attributes and the identity of what it saved."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return torch.zeros(a.shape, device=a.device).copy_(a)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        factor = getattr(a, "factor", 1) + (a is b) + isinstance(a, Doubling)
        return grad * factor * a.as_subclass(torch.Tensor).cos(), None


def tagged(a):
    a = a * 1
    a.factor = 0.25
    return a


def reads_the_objects(a, b):
    return (a.sin() * getattr(a, "factor", 1) * (2 if a is b else 1)).as_subclass(torch.Tensor)


def reaches_earlier_rows(rows):
    return rows.detach().as_strided((SIDE, SIDE), (SIDE, 1), 0).sin() * rows.mean()


def under_autocast(a, weight):
    with torch.autocast(a.device.type, dtype=torch.bfloat16):
        return F.linear(a, weight).float() / SIDE


# Each takes two activations and a weight, all SIDE x SIDE, and gives an activation.
OPS = [
    lambda a, b, w: a * b.tanh(),
    lambda a, b, w: a.sin() + b,
    lambda a, b, w: a.cos(),
    lambda a, b, w: a - b / 2,
    lambda a, b, w: a + w,
    lambda a, b, w: a * w[3],
    lambda a, b, w: F.linear(a, w, w[0]) / SIDE,
    lambda a, b, w: a @ b.sigmoid() / SIDE,
    lambda a, b, w: under_autocast(a, w),
    lambda a, b, w: F.layer_norm(a, [SIDE], w[1], w[2]),
    lambda a, b, w: F.gelu(a),
    lambda a, b, w: F.dropout(a, 0.2),
    lambda a, b, w: a.softmax(0),
    lambda a, b, w: a.cumsum(0) / SIDE,
    lambda a, b, w: a.bfloat16().float().sin(),
    lambda a, b, w: a.t(),
    lambda a, b, w: a[3:4].expand(SIDE, SIDE),
    lambda a, b, w: torch.cat([a, b])[1::2],
    lambda a, b, w: a.detach() + b,
    lambda a, b, w: a.detach() * 2,
    lambda a, b, w: (a + 1).relu_(),
    lambda a, b, w: (a + 1).mul_(b.tanh()),
    lambda a, b, w: (a[2:9] * b[11:18]).mean() + a,
    lambda a, b, w: FusedKernel.apply(a * 2),
    lambda a, b, w: ReadsTheObject.apply(a, b),
    lambda a, b, w: ReadsTheObject.apply(tagged(a), a),
    lambda a, b, w: ReadsTheObject.apply((a * 1).as_subclass(Doubling), b),
    lambda a, b, w: a @ w.clone().detach() / SIDE,
]


class Running(torch.nn.Module):
    """Has the effects that a second run repeats. `olds` holds each mean, as a state dict would."""

    def __init__(self, device):
        super().__init__()
        self.register_buffer("mean", torch.zeros(SIDE, device=device))
        self.peak, self.olds = torch.zeros(SIDE, device=device), []

    def rebinds_a_buffer(self, a, b, w):
        self.olds.append(self.mean)
        self.mean = 0.9 * self.mean + 0.1 * a.detach().as_subclass(torch.Tensor).mean(0)
        return a - self.mean

    def rebinds_an_attribute(self, a, b, w):
        self.olds.append(self.peak)
        self.peak = self.peak / 2 + a.detach().as_subclass(torch.Tensor).amax(0).tanh()
        return a * self.peak

    def draws_in_python(self, a, b, w):
        return a * random.random()


def read_on(side, tensor):
    """Nothing but plain autograd keeps the tensor for that stream."""
    main, saves_it = torch.accelerator.current_stream(), tensor.sin()
    side.wait_stream(main)
    torch.accelerator.set_stream(side)
    with torch.no_grad():
        seen = tensor.amax(0)
    torch.accelerator.set_stream(main)
    return seen, saves_it


def random_region(choose, reentrant, running, depth=0):
    """An op like those above, which checkpoints some of them."""
    ops = choose.choices(OPS, k=choose.randint(1, 4))
    if depth == 0 and not reentrant and choose.random() < 0.2:
        ops.append(random_region(choose, reentrant, running, depth + 1))
    if choose.random() < 0.25:
        effects = [running.rebinds_a_buffer, running.rebinds_an_attribute, running.draws_in_python]
        ops.insert(choose.randint(0, len(ops)), choose.choice(effects))
    dress = choose.choice([lambda a: a, tagged, lambda a: (a * 1).as_subclass(Doubling)])

    def body(a, b, w, rows):
        a = reads_the_objects(a, b) + reaches_earlier_rows(rows)
        for op in ops:
            a = op(a, b, w)
        return a * w[1]

    def region(a, b, w):
        rows = (b * 1).contiguous()[SIDE // 2 :]
        return checkpoint(body, dress(a), b, w, rows, use_reentrant=reentrant)

    return region


def on_a_thread(tensor):
    thread = threading.Thread(target=lambda: tensor.data[5, 3].add_(1))
    thread.start()
    thread.join()


def through_the_address(tensor):
    ctypes.c_float.from_address(tensor.data_ptr()).value += 1


SEEN_WRITES = [lambda t: t.data[4, 2].mul_(0.5), lambda t: t.data[7, 1].add_(t.data[2, 6].cos())]
WRITES = [*SEEN_WRITES, on_a_thread]
HOST_WRITES = [through_the_address, lambda t: t.detach().numpy()[2].fill(0.25)]


def run(seed, context, device):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    random.seed(seed)
    running, read_aside = Running(device), []
    side = None if device == "cpu" else torch.Stream(device)
    leaves = [leaf(device, SIDE, SIDE) for _ in range(3)]
    writes = WRITES + (HOST_WRITES if device == "cpu" else [])

    # A reentrant region allows neither `autograd.grad` nor a second derivative.
    reentrant = choose.random() < 0.2

    def one_of(writes):
        """Before torch 2.13 a region cannot notice these writes, and is documented not to."""
        write = choose.choice(writes)
        return write if REPLAYS_OPS or not has_region else id

    losses, has_region = [], False
    for _ in range(choose.randint(1, 2)):
        with context:
            live = [leaves[0] * 2, leaves[0].sin()]
            for _ in range(30):
                roll = choose.random()
                if roll < 0.12:
                    one_of(writes)(choose.choice(live))
                elif roll < 0.14:
                    one_of(writes)(choose.choice(leaves[1:]))
                elif roll < 0.17:
                    context.synchronize()
                elif roll > 0.94 and side is not None:
                    read_aside.append(read_on(side, choose.choice(live) + leaves[0]))
                else:
                    arguments = choose.choice(live), live[-1], choose.choice(leaves[1:])
                    op = (
                        random_region(choose, reentrant, running)
                        if roll < 0.25
                        else choose.choice(OPS)
                    )
                    has_region |= roll < 0.25
                    live.append(op(*arguments))
                    del arguments
                if len(live) > 3:
                    del live[choose.randrange(len(live) - 1)]
            losses.append(sum((each * leaves[0]).sum() for each in live))
        if (last := choose.choice(live)).grad_fn is not None:
            one_of(writes)(last)
        del live, last
    if side is not None:
        torch.accelerator.current_stream().wait_stream(side)
    gradients = []
    for loss in choose.choices(losses, k=2):
        if choose.random() < 0.7:  # A subclass's `backward` makes every region run again.
            loss = loss.as_subclass(torch.Tensor)
        if choose.random() < 0.3:
            one_of(SEEN_WRITES)(choose.choice(leaves))
        if not reentrant and choose.random() < 0.3:
            (first,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
            loss = (first.tanh() * leaves[0]).sum()
        loss.backward(retain_graph=True)
        gradients += [each.grad.cpu().clone() for each in leaves if each.grad is not None]
    states = [running.mean, running.peak, *(seen.detach() for seen, _ in read_aside)]
    return [*gradients, *(each.cpu() for each in states), torch.get_rng_state(), random.random()]


def budget_for(seed, device, directory):
    choose = random.Random(~seed)
    # The process's resident memory is too coarse for limits of this size.
    units = choose.choice([0, 0, 0, None] if device == "cpu" else [0, 0, 15, 25, 40, 60, None])
    return tse.MemoryBudget(
        units and torch.accelerator.memory_allocated() + units * UNIT,
        offload=choose.random() < 0.4,
        min_bytes=choose.choice([0, 0, 1024, UNIT]),
        directory=directory,
    )


@contextlib.contextmanager
def limit_may_be_too_low():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "MemoryBudget could not keep")
        yield


SEEDS = int(os.environ.get("RANDOM_PROGRAMS", 40))


def test_random_programs_match_plain_autograd(device, tmp_path):
    recomputing = offloading = 0
    for seed in range(SEEDS):
        expected = run(seed, Plain(), device)
        budget = budget_for(seed, device, tmp_path)
        try:
            with limit_may_be_too_low():
                for _ in range(2):  # The second step has learned from the first.
                    assert_identical(run(seed, budget, device), expected)
        except (RuntimeError, AssertionError) as error:
            pytest.fail(f"seed {seed}: {error}")
        recomputing += budget.stats.bytes_recomputed > 0
        offloading += budget.stats.bytes_restored > 0
    assert recomputing > (0.6 if REPLAYS_OPS else 0.4) * SEEDS  # Without replay, only regions do.
    assert offloading > 0.2 * SEEDS
