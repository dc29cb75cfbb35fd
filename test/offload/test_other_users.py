"""Memory stays for the streams and the addresses that count on plain autograd holding it."""

import ctypes
import functools
import threading
import types

import pytest
import torch

import sim_device
import torch_storage_ext as tse
from offload_support import Plain, assert_identical, chain, leaf
from support import run_code

SIDE = 64
UNIT = SIDE * SIDE * 4
MODES = {
    "offloader": tse.ActivationOffloader,
    "budget": functools.partial(tse.MemoryBudget, 0),
    "budget that drops": functools.partial(tse.MemoryBudget, 0, offload=False),
}


@pytest.fixture(params=MODES)
def context(request, tmp_path):
    return MODES[request.param](min_bytes=0, directory=tmp_path)


def assert_same_in_two_steps(program, context):
    def results(context):
        torch.manual_seed(0)
        return [each.cpu() for each in program(context)]

    expected = results(Plain())
    for _ in range(2):
        assert_identical(results(context), expected)


def on(stream, work, *args):
    """Does the work after all that the current stream has been given. Nothing waits for it."""
    main = torch.accelerator.current_stream()
    stream.wait_stream(main)
    torch.accelerator.set_stream(stream)
    try:
        return work(*args)
    finally:
        torch.accelerator.set_stream(main)


def on_a_thread(side, h):
    side.wait_stream(torch.accelerator.current_stream())
    found = []
    thread = threading.Thread(target=lambda: found.append(on(side, torch.amax, h.data, 0)))
    thread.start()
    thread.join()
    return found[0]


def largest(h):
    return h.detach().amax(0)


READS = {
    "no_grad": lambda side, h: on(side, torch.no_grad()(largest), h),
    "grad mode": lambda side, h: on(side, largest, h),
    "inference mode": lambda side, h: on(side, torch.inference_mode()(largest), h),
    "thread": on_a_thread,
}


def watched_layers(context, device, read):
    x, weight, side = leaf(device, SIDE, SIDE), leaf(device, SIDE, SIDE), torch.Stream(device)
    seen = []
    with context:
        h = x
        for _ in range(8):
            h = h @ weight
            seen.append(read(side, h))  # Before its save.
            h = h.sin().tanh()
            seen.append(read(side, h))
        loss = chain(h, 2)
    seen.append(read(side, h))
    del h
    context.synchronize()
    torch.accelerator.current_stream().wait_stream(side)
    loss.backward()
    return [x.grad, *seen]


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_side_stream_may_read_a_saved_tensor_with_no_record_stream(read, context, accelerator):
    assert_same_in_two_steps(lambda context: watched_layers(context, accelerator, read), context)


@pytest.mark.sim
def test_side_stream_may_read_it_in_a_kernel_that_is_no_op(context):
    def copy(source, target):
        target.copy_(source)

    def read(side, h):
        target = torch.empty_like(h)
        on(side, lambda: sim_device.launch(copy, reads=[h], writes=[target]))
        return target

    assert_same_in_two_steps(lambda context: watched_layers(context, "sim", read), context)


def test_side_stream_may_write_to_a_saved_tensor(context, accelerator):
    def program(context):
        x, side = leaf(accelerator, SIDE, SIDE), torch.Stream(accelerator)
        with context:
            h = x * 2
            loss = h.sin().sum()
            on(side, h.data.mul_, 3)
            del h
            loss = loss + chain(x, 4)
        context.synchronize()
        torch.accelerator.current_stream().wait_stream(side)
        loss.backward()
        return [x.grad]

    assert_same_in_two_steps(program, context)


@pytest.mark.sim
def test_stream_that_used_no_saved_tensor_is_not_waited_for(context):
    def slow(target):
        target.zero_()

    x, other, side = leaf("sim", SIDE, SIDE), torch.empty(1, device="sim"), torch.Stream("sim")
    torch.accelerator.synchronize()
    with context:
        on(side, lambda: sim_device.launch(slow, writes=[other], flops=1e13))
        loss = chain(x, 8)
    loss.backward()
    torch.accelerator.current_stream().synchronize()
    assert not side.query()
    torch.accelerator.synchronize()


@pytest.mark.sim
def test_first_switch_of_streams_in_a_process_is_noticed():
    run_code(
        f"""
        import torch, sim_device, torch_storage_ext as tse

        sim_device.load()
        h, side = torch.ones({SIDE}, {SIDE}, device="sim", requires_grad=True), torch.Stream("sim")
        with tse.ActivationOffloader(min_bytes=0) as offloader:
            for _ in range(4):
                h = h.tanh()
                side.wait_stream(torch.accelerator.current_stream())
                with side:
                    h.detach().amax(0)
        offloader.synchronize()
        assert offloader.stats.bytes_offloaded == 3 * {UNIT}
        assert sim_device.take_reports() == []
        """
    )


class ReadsAnAddress(torch.autograd.Function):
    """Finds its argument again in backward by the address that it took in forward."""

    @staticmethod
    def forward(ctx, x, keep, saves):
        ctx.save_for_backward(*[x] * saves)
        ctx.find = keep(ctx, x)
        return x.square() / 2

    @staticmethod
    def backward(ctx, grad):
        values = (ctypes.c_float * grad.numel()).from_address(ctx.find(ctx))
        return grad * torch.frombuffer(values, dtype=torch.float32).view_as(grad), None, None


def on_the_context(pack, unpack):
    def keep(ctx, x):
        ctx.kept = pack(x.data_ptr())
        return lambda ctx: unpack(ctx.kept)

    return keep


def elsewhere(take):
    def keep(ctx, x):
        address = torch.tensor(take(x))
        return lambda ctx: address.item()

    return keep


ESCAPES = {
    "number": on_the_context(int, int),
    "inner number": on_the_context(lambda it: it + 400, lambda it: it - 400),
    "nested": on_the_context(lambda it: {"x": [(it,)]}, lambda it: it["x"][0][0]),
    "object": on_the_context(lambda it: types.SimpleNamespace(x=it), lambda it: it.x),
    "ctypes": on_the_context(ctypes.c_void_p, lambda it: it.value),
    "data_ptr": elsewhere(tse.data_ptr),
    "const_data_ptr": elsewhere(tse.const_data_ptr),
    "storage": elsewhere(lambda x: tse.data_ptr(x.untyped_storage())),
    "op": elsewhere(lambda x: torch.ops.torch_storage_ext.data_ptr(x)),
    "pointer_table": elsewhere(lambda x: tse.pointer_table([x]).item()),
}


@pytest.mark.parametrize("saves", [True, False], ids=["saved by it", "saved by another op"])
@pytest.mark.parametrize("keep", ESCAPES.values(), ids=ESCAPES)
def test_storage_whose_address_has_escaped_stays(keep, saves, context):
    def program(context):
        x = leaf("cpu", SIDE, SIDE)
        with context:
            h = (x * 2).tanh() if not saves else x * 2
            loss = chain(ReadsAnAddress.apply(h, keep, saves), 4)
            del h
        context.synchronize()
        loss.backward()
        return [x.grad]

    assert_same_in_two_steps(program, context)
    assert context.stats.bytes_kept["not owned"] == 2 * UNIT
