"""Every way to change a tensor between an op and its replay, at every time."""

import ctypes
import threading

import pytest
import torch

from budget_support import (
    anchor,
    assert_recomputed_as_plain,
    dropping_budget,
    finish,
    needs_replay,
    results_of,
)
from offload_support import Plain, Probe, assert_identical, leaf

SIDE = 48
UNIT = SIDE * SIDE * 4
pytestmark = needs_replay


def at_address(address):
    ctypes.c_float.from_address(address + 8).value += 1


class Kernel(torch.autograd.Function):
    """Runs `write` as a fused kernel would, on the tensors that it is given or on others."""

    @staticmethod
    def forward(ctx, write, *tensors):
        write()
        return torch.zeros(())


def on_another_thread(tensor, write=lambda tensor: tensor.data.add_(1)):
    thread = threading.Thread(target=write, args=[tensor])
    thread.start()
    thread.join()


def under_no_grad(tensor):
    with torch.no_grad():
        tensor.add_(1)


def under_inference_mode(tensor):
    with torch.inference_mode():
        tensor.data.add_(1)


def free_and_refill(tensor):
    storage = tensor.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0)
    storage.resize_(nbytes)
    tensor.data.fill_(0.5)


def after_a_lazy_clone(tensor):
    clone = torch._lazy_clone(tensor.detach())
    tensor.data.add_(1)
    return clone


# The observer sees an op for each of these, if it is made inside the block.
SEEN = {
    ".data": lambda t: t.data.mul_(3),
    "part of .data": lambda t: t.data[3:].mul_(3),
    "detach": lambda t: t.detach().add_(1),
    "no_grad": under_no_grad,
    "inference_mode": under_inference_mode,
    "out=": lambda t: torch.neg(t.data, out=t.data),
    "foreach": lambda t: torch._foreach_mul_([t.data], 3),
    "setitem": lambda t: t.data.__setitem__(2, 7.0),
    "other dtype": lambda t: t.data.view(torch.int32).bitwise_xor_(1 << 20),
    "new .data": lambda t: setattr(t, "data", t.data + 1),
    "lazy clone": after_a_lazy_clone,
}
UNSEEN = {
    "thread": on_another_thread,
    "lazy clone on a thread": lambda t: on_another_thread(t, after_a_lazy_clone),
    "resize_": free_and_refill,
}
UNSEEN_ON_THE_CPU = {
    "numpy": lambda t: t.detach().numpy().__iadd__(1),
    "dlpack": lambda t: torch.from_dlpack(t.detach()).add_(1),
    "address": lambda t: at_address(t.data_ptr()),
    "storage's address": lambda t: at_address(t.untyped_storage().data_ptr()),
    "storage": lambda t: t.untyped_storage().fill_(1),
    "apply_": lambda t: t.detach()[:1].apply_(lambda value: value + 1),
    "share_memory_": lambda t: at_address(t.detach().share_memory_().data_ptr()),
    "Function's argument": lambda t: Kernel.apply(lambda: at_address(t.data_ptr()), t),
    "Function's closure": lambda t: Kernel.apply(lambda: at_address(t.data_ptr())),
}
WRITES = SEEN | UNSEEN | UNSEEN_ON_THE_CPU
TARGETS = ["source", "step", "result", "bias", "weight", "buffer"]
IN_THE_BLOCK = ["before the save", "after the save", "after the drop"]
TIMES = [*IN_THE_BLOCK, "after the block", "in a hook", "in a custom backward"]


def run_with_a_write(context, device, write, target, time):
    x, bias, weight = leaf(device, SIDE, SIDE), leaf(device, SIDE), leaf(device, SIDE, SIDE)
    buffer, held = leaf(device, SIDE, SIDE).detach(), {}

    def write_if(now):
        if now == time:
            write(held.pop(target))

    with context:
        source = anchor(x)
        step = source + weight
        result = step * 2 + bias
        held[target] = (source, step, result, bias, weight, buffer)[TARGETS.index(target)]
        loss = finish(source, source + buffer)
        write_if("before the save")
        loss = loss + finish(result)
        write_if("after the save")
        del source, step, result
        loss = loss + finish(x * 3)  # This one is recomputed whatever else is.
        write_if("after the drop")
        loss = Probe.apply(loss, lambda: write_if("in a custom backward"))
    write_if("after the block")
    loss.register_hook(lambda _: write_if("in a hook"))
    try:
        return torch.autograd.grad(loss, [x, bias, weight])
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return [torch.tensor(-1)]  # Plain autograd must refuse too.


def check_write(name, target, time, device):
    def program(context):
        return run_with_a_write(context, device, WRITES[name], target, time)

    budget, expected = dropping_budget(device), results_of(program, Plain())
    try:
        assert_identical(results_of(program, budget), expected)
    except (RuntimeError, AssertionError) as error:
        pytest.fail(f"writing to the {target} {time}: {error}")
    was_refused, freed_a_weight = expected[0].dim() == 0, (name, target) == ("resize_", "weight")
    assert budget.stats.bytes_recomputed >= UNIT or was_refused or freed_a_weight


def test_with_no_write_the_result_is_recomputed(device):
    budget = assert_recomputed_as_plain(
        lambda context: run_with_a_write(context, device, None, "weight", "never"), device
    )
    assert budget.stats.bytes_recomputed == 2 * UNIT


@pytest.mark.parametrize("name", SEEN | UNSEEN)
def test_write_gives_the_plain_gradient(name, device):
    for target in TARGETS:
        for time in TIMES:
            check_write(name, target, time, device)


@pytest.mark.parametrize("name", UNSEEN_ON_THE_CPU)
def test_write_to_host_memory_gives_the_plain_gradient(name):
    for target in TARGETS:
        for time in TIMES:
            check_write(name, target, time, "cpu")


def test_write_through_an_array_that_was_made_before_the_op():
    def program(context):
        x = leaf("cpu", SIDE, SIDE)
        with context:
            source = anchor(x)
            array = source.detach().numpy()
            loss = finish(source, source * 2)
            array += 1
            del source, array
            loss = loss + finish(x * 3)
        return torch.autograd.grad(loss, x)

    assert_recomputed_as_plain(program, "cpu")


def test_custom_backward_may_overwrite_a_source_that_it_saved(device):
    def program(context):
        x = leaf(device, SIDE, SIDE)
        with context:
            source = anchor(x)
            loss = finish(source * 2)
            # A view that is saved without being an argument, as of a module's workspace.
            loss = SavesAndOverwrites.apply(loss, [source.detach()])
            del source
            loss = loss + finish(x * 3)
        return [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]

    assert_recomputed_as_plain(program, device, 4 * UNIT)


class SavesAndOverwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tensors):
        ctx.save_for_backward(*tensors)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        return grad * saved.data.add_(1).mean(), None


@pytest.mark.parametrize("name", ["_saved_self", "_saved_result"])
def test_write_through_an_attribute_of_a_node(name, device):
    def program(context):
        x = leaf(device, SIDE, SIDE)
        with context:
            source = anchor(x).tanh()
            saver = source.sin()
            nodes = {"_saved_self": saver.grad_fn, "_saved_result": source.grad_fn}
            loss = saver.sum() + finish(source * 2)
            del source, saver
            loss = loss + finish(x * 3, (x * 4).tanh())
        getattr(nodes[name], name).data.mul_(0.5)
        return torch.autograd.grad(loss, x)

    assert_recomputed_as_plain(program, device, 2 * UNIT)


def test_users_pack_hook_may_edit_a_result_inside_its_op(device):
    def round_in_place(tensor):
        return tensor.data.round_().clone()

    def program(context):
        x = leaf(device, SIDE, SIDE)
        with context:
            with torch.autograd.graph.saved_tensors_hooks(round_in_place, lambda saved: saved):
                edited = x.exp()
            loss = finish(edited)
            del edited
            loss = loss + finish(x * 3)
        return torch.autograd.grad(loss, x)

    assert_recomputed_as_plain(program, device)


def test_defensive_clone_protects_a_queue_that_is_written_after_the_block(device):
    def program(context):
        query, queue = leaf(device, SIDE, SIDE), leaf(device, SIDE, SIDE).detach()
        with context:
            loss = finish((query * 2) @ queue.clone().detach())
        queue[:, :8] = 0
        return torch.autograd.grad(loss, query)

    assert_recomputed_as_plain(program, device)


@pytest.mark.parametrize(
    "make", [torch.Tensor.detach, torch.nn.Parameter], ids=["buffer", "parameter"]
)
@pytest.mark.parametrize(
    "change", [torch.Tensor.neg_, lambda t: t.copy_(t.flip(0))], ids=["sign", "order"]
)
def test_optimizer_that_steps_inside_backward_gets_the_plain_gradient(make, change, device):
    def program(context):
        weight, noise = (
            leaf(device, 124, 124, dtype=torch.float64),
            make(leaf(device, 124, 124, dtype=torch.float64).detach()),
        )
        weight.register_post_accumulate_grad_hook(lambda it: (it.data.sub_(it.grad), None)[1])
        with context:
            loss = finish(weight * 2 + noise, weight * 3)
        change(noise.data)
        loss.backward()
        return [weight]

    assert_recomputed_as_plain(program, device)


def test_buffer_may_be_written_through_an_address_that_was_taken_before_the_block():
    def program(context):
        x, buffer = leaf("cpu", SIDE, SIDE), torch.randn(SIDE, SIDE)
        address = buffer.data_ptr()
        with context:
            loss = finish(x + buffer, x * 2)
        at_address(address)
        return torch.autograd.grad(loss, x)

    assert_recomputed_as_plain(program, "cpu")


def test_weight_may_be_freed_between_the_passes(device):
    def program(context):
        x, weight = leaf(device, SIDE, SIDE), torch.nn.Parameter(leaf(device, SIDE, SIDE), False)
        with context:
            loss = finish(x + weight)
        weight.untyped_storage().resize_(0)
        return torch.autograd.grad(loss, x)

    budget = assert_recomputed_as_plain(program, device)
    # Its copy took memory, so no later recipe rests on a weight.
    assert_identical(results_of(program, budget), results_of(program, Plain()))
    assert budget.stats.bytes_recomputed == UNIT


@pytest.mark.sim
def test_one_copy_of_a_weight_serves_all_its_readers():
    x, weight = leaf("sim", SIDE, SIDE), leaf("sim", SIDE, SIDE)
    with dropping_budget("sim") as budget:
        loss = sum(finish(x + weight) for _ in range(20))
        before = torch.accelerator.memory_allocated()
        weight.data.mul_(2)
        assert UNIT <= torch.accelerator.memory_allocated() - before < 2 * UNIT
    loss.backward()
    assert budget.stats.bytes_recomputed == 20 * UNIT
