"""The simulated accelerator itself: it computes what the CPU does, and catches what it should."""

import contextlib
import copy
import io
import re
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sim_device
from sim_device.transformer import Transformer, random_tokens

pytestmark = pytest.mark.sim

MIB = 2**20
MIB_COPY_SECONDS = MIB / 25e9 + 2e-6


def pinned(nbytes=MIB):
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)


def filled(nbytes=MIB, device="sim"):
    """A tensor whose kernel is still queued."""
    return torch.ones(nbytes, dtype=torch.uint8, device=device)


def stream_after_current():
    stream = torch.Stream()
    stream.wait_stream(torch.accelerator.current_stream())
    return stream


def copy_on(stream, destination, source):
    with stream:
        destination.copy_(source, non_blocking=True)
    return stream.record_event()


def gradients(model, tokens):
    torch.manual_seed(1)
    return [g.cpu() for g in torch.autograd.grad(model(tokens), list(model.parameters()))]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


class TestRaceDetector:
    ORDERINGS = pytest.mark.parametrize(
        "order_after",
        [
            lambda event: torch.accelerator.current_stream().wait_event(event),
            lambda event: event.synchronize(),
            lambda event: list(iter(event.query, True)),
            lambda event: torch.accelerator.synchronize(),
        ],
        ids=["stream_wait", "host_wait", "true_query", "device_wait"],
    )

    def test_missing_wait_is_reported(self):
        source, destination = pinned(), filled()
        stream = stream_after_current()
        event = copy_on(stream, destination, source)
        assert not event.query()
        destination.neg()
        assert sim_device.take_reports() == [
            "race: aten::neg on stream 0 of sim:0 reads bytes [0, 1048576) of memory allocated on "
            f"stream 0 of sim:0 while a copy to the device on stream {stream.stream_id} of sim:0 "
            "writes bytes [0, 1048576)"
        ]
        event.synchronize()

    @ORDERINGS
    def test_wait_is_not_reported(self, order_after):
        source, destination = pinned(), filled()
        order_after(copy_on(stream_after_current(), destination, source))
        destination.neg()
        assert sim_device.take_reports() == []

    def test_early_free_is_reported(self):
        source = filled()
        copy_on(stream_after_current(), pinned(), source)
        del source
        (report,) = sim_device.take_reports()
        assert report.startswith("unsafe free")
        assert "a copy to the host" in report

    @ORDERINGS
    def test_free_after_a_wait_is_not_reported(self, order_after):
        source = filled()
        order_after(copy_on(stream_after_current(), pinned(), source))
        del source
        assert sim_device.take_reports() == []

    def test_record_stream_makes_a_free_safe_by_delaying_reuse(self):
        source, stream = filled(), stream_after_current()
        copy_on(stream, pinned(), source)
        source.record_stream(stream)
        address = source.data_ptr()
        del source
        early = filled()
        stream.synchronize()
        # Free blocks that earlier tests left may be handed out first.
        later = [filled() for _ in range(64)]
        assert early.data_ptr() != address
        assert any(each.data_ptr() <= address < each.data_ptr() + each.nbytes for each in later)
        assert sim_device.take_reports() == []

    def test_writing_a_block_that_its_last_user_may_still_hold_is_reported(self):
        stream = stream_after_current()
        filled()
        destination = torch.empty(MIB, dtype=torch.uint8, device="sim")
        copy_on(stream, destination, pinned()).synchronize()
        (report,) = sim_device.take_reports()
        assert report.startswith("unsafe reuse: a copy to the device")

    def test_write_during_a_read_is_reported_and_a_second_read_is_not(self):
        source = filled()
        event = copy_on(stream_after_current(), pinned(), source)
        source.neg()
        assert sim_device.take_reports() == []
        source.neg_()
        (report,) = sim_device.take_reports()
        assert report.startswith("race: aten::neg on stream 0 of sim:0 writes")
        event.synchronize()

    @pytest.mark.parametrize(("start", "races"), [(1023, 1), (1024, 0)])
    def test_pinned_slab_is_checked_by_byte_range(self, start, races):
        slab, source = pinned(), filled(1024)
        copy_on(stream_after_current(), slab[:1024], source)
        copy_on(stream_after_current(), slab[start : start + 1024], source)
        assert len(sim_device.take_reports()) == races
        torch.accelerator.synchronize()

    def test_host_access_needs_the_host_to_wait(self):
        host, source = pinned(), filled()
        event = copy_on(stream_after_current(), host, source)
        torch.accelerator.current_stream().wait_event(event)
        sim_device.host_access(host[8:16], write=False)
        (report,) = sim_device.take_reports()
        assert report.startswith("race: host code on the host reads bytes [8, 16) of pinned memory")
        event.synchronize()
        sim_device.host_access(host, write=True)
        assert sim_device.take_reports() == []

    def test_backward_across_streams_and_devices_is_ordered_by_autograd(self):
        x = torch.ones(4, device="sim", requires_grad=True)
        stream = stream_after_current()
        with stream:
            y = x.exp()
        torch.accelerator.current_stream().wait_stream(stream)
        y.record_stream(torch.accelerator.current_stream())
        y.to("sim:1").sum().backward()
        assert_equal(x.grad, torch.ones(4).exp())
        assert sim_device.take_reports() == []


class TestIgnoring:
    @staticmethod
    def use_each_ordering():
        source, host, other = filled(), pinned(), filled()
        side = stream_after_current()
        event = copy_on(side, host, source)
        torch.accelerator.current_stream().wait_event(event)
        source.neg_()
        event.synchronize()
        sim_device.host_access(host, write=False)
        with side:
            other.abs()
        other.record_stream(side)
        del other
        torch.accelerator.synchronize()
        return sim_device.take_reports()

    @pytest.mark.parametrize(
        ("ordering", "causes"),
        [
            ("side stream waits", {"race: a copy", "race: aten::abs", "unsafe reuse: aten::abs"}),
            ("default stream waits", {"race: aten::neg"}),
            ("record_stream", {"unsafe free: memory"}),
            ("event synchronize", {"race: host code"}),
        ],
    )
    def test_only_the_chosen_ordering_is_lost_and_only_inside_the_block(self, ordering, causes):
        with sim_device.ignoring(ordering):
            reports = self.use_each_ordering()
        assert {re.match(r".+?: (a copy|host code|\S+)", text)[0] for text in reports} == causes
        assert self.use_each_ordering() == []

    def test_unknown_ordering_is_refused(self):
        with pytest.raises(ValueError, match=r"one of .*record_stream.*, not 'waits'"):
            sim_device.ignoring("waits")


class TestClock:
    @pytest.mark.parametrize(("opposite", "copies"), [(True, 1), (False, 2)])
    def test_there_is_one_copy_engine_each_way(self, opposite, copies):
        first = (pinned(), filled())
        second = (filled(), pinned()) if opposite else (pinned(), filled())
        torch.accelerator.synchronize()
        start = sim_device.now()
        copy_on(torch.Stream(), *first)
        copy_on(torch.Stream(), *second)
        torch.accelerator.synchronize()
        assert sim_device.now() - start == pytest.approx(copies * MIB_COPY_SECONDS, abs=3e-6)

    @pytest.mark.parametrize("overlap", [True, False])
    def test_copy_overlaps_compute_only_on_another_stream(self, overlap):
        matrix, source = torch.ones(256, 256, device="sim"), filled()
        torch.accelerator.synchronize()
        start = sim_device.now()
        matrix @ matrix
        copy_on(torch.Stream() if overlap else torch.accelerator.current_stream(), pinned(), source)
        assert sim_device.now() - start < 3e-6, "the host runs ahead"
        torch.accelerator.synchronize()
        expected = 2 * 256**3 / 0.5e12 + 2e-6 + (0 if overlap else MIB_COPY_SECONDS)
        assert sim_device.now() - start == pytest.approx(expected, abs=3e-6)

    def test_events_measure_virtual_milliseconds(self):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        source = filled()
        start.record()
        pinned().copy_(source, non_blocking=True)
        end.record()
        end.synchronize()
        assert start.elapsed_time(end) == pytest.approx(MIB_COPY_SECONDS * 1e3)

    @pytest.mark.parametrize(
        ("use", "blocks"),
        [
            (lambda x: x.to("cpu", non_blocking=True), 0),
            (lambda x: x.copy_(pinned(), non_blocking=True), 0),
            (lambda x: x.copy_(pinned()), 1),
            (lambda x: x.copy_(torch.ones(MIB, dtype=x.dtype), non_blocking=True), 1),
            (lambda x: torch.empty(MIB, dtype=x.dtype).copy_(x, non_blocking=True), 1),
            (lambda x: x[0].item(), 1),
            (lambda x: x.nonzero(), 1),
        ],
    )
    def test_host_blocks_where_it_would_on_cuda(self, use, blocks):
        use(filled())
        assert sim_device.counters().host_blocks == blocks

    def test_wait_in_a_background_thread_orders_but_takes_no_step_time(self):
        host, source = pinned(), filled()
        event = copy_on(stream_after_current(), host, source)
        start, done = sim_device.now(), []

        def write_to_disk():
            event.synchronize()
            sim_device.host_access(host, write=False)
            done.append(event.query())

        thread = threading.Thread(target=write_to_disk)
        thread.start()
        thread.join()
        assert done == [True]
        assert (sim_device.now(), sim_device.counters().host_blocks) == (start, 0)


class TestMemory:
    def test_addresses_do_not_fit_a_signed_integer(self):
        assert filled().data_ptr() >= 2**63

    def test_freed_block_is_reused_only_on_its_stream(self):
        address = filled().data_ptr()
        with torch.Stream():
            assert filled().data_ptr() != address
        assert filled().data_ptr() == address

    def test_statistics_are_kept_for_each_device(self):
        before = [torch.accelerator.memory_allocated(index) for index in (0, 1)]
        kept = filled(1000, "sim:1")
        filled(MIB, "sim:1")
        assert torch.accelerator.max_memory_allocated(0) == before[0]
        assert torch.accelerator.max_memory_allocated(1) == before[1] + 1024 + MIB
        torch.accelerator.reset_peak_memory_stats(kept.device)
        assert torch.accelerator.max_memory_allocated(1) == before[1] + 1024

    def test_pinned_requests_round_up_and_are_reused_once_their_copies_end(self):
        before = sim_device.counters().pinned_bytes
        source = filled(MIB + 1)
        for _ in range(2):
            pinned(MIB + 1).copy_(source, non_blocking=True)
        torch.accelerator.synchronize()
        assert pinned(MIB + 1)[5:].is_pinned()
        assert not torch.ones(3).is_pinned()
        sim_device.empty_caches()
        counters = sim_device.counters()
        assert (counters.bytes_to_host, counters.bytes_to_device) == (2 * (MIB + 1), 0)
        assert (counters.pinned_bytes, counters.peak_pinned_bytes) == (before, before + 4 * MIB)
        assert (counters.host_blocks, counters.pinned_allocations) == (1, 3)

    def test_storage_resizes_and_is_not_read_when_freed(self):
        x = torch.arange(4.0, device="sim")
        x.untyped_storage().resize_(64)
        assert_equal(x, torch.arange(4.0))
        x.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="illegal memory access"):
            x + 1

    def test_pinning_can_be_made_to_fail(self):
        with sim_device.failing_pinning(), pytest.raises(RuntimeError, match="failed to pin"):
            pinned()
        assert pinned().is_pinned()

    def test_streams_can_be_taken_away(self):
        model, tokens = Transformer(1, 8), random_tokens(2, 4)
        expected = gradients(model, tokens)
        with sim_device.no_streams():
            with pytest.raises(RuntimeError, match="doesn't support creating a new Stream"):
                torch.Stream()
            with pytest.raises(RuntimeError, match="doesn't support events"):
                torch.Event().record()
            assert_equal(gradients(model.to("sim"), tokens.to("sim")), expected)
        assert torch.Stream().record_event().query()


def lazy_twins(x):
    twin = x._lazy_clone()
    twin.add_(1)
    return torch.stack([x, twin])


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x[1:], file)
    file.seek(0)
    return torch.load(file)


def sparse_gradient(x):
    sparse, dense = x.relu().to_sparse().requires_grad_(), x.t().requires_grad_()
    sparse_grad, dense_grad = torch.autograd.grad(
        torch.sparse.mm(sparse, dense).sum(), (sparse, dense)
    )
    return sparse_grad.to_dense() + dense_grad.t()


OPS = {
    "conjugate": lambda x: torch.complex(x, x).conj() @ torch.complex(x, -x).mH,
    "convolution": lambda x: torch.conv2d(x[None, None], x[None, None, :2, :2]),
    "deepcopy": lambda x: copy.deepcopy(x.t()[1:]),
    "foreach": lambda x: torch._foreach_add([x, x], [x, x])[1],
    "growing_out": lambda x: torch.sin(x, out=x.new_empty(0)),
    "growing_resize": lambda x: x.resize_(40)[:12],
    "growing_set": lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (40,))[:10],
    "index_from_cpu": lambda x: x[torch.tensor([2, 0])],
    "lazy_clone": lazy_twins,
    "mask": lambda x: x[x > 0],
    "negative_bit": lambda x: torch._neg_view(x),
    "save": saved_and_loaded,
    "set_empty": lambda x: x.set_(),
    "sparse": lambda x: (x.relu().to_sparse() * 2).add_(x.to_sparse()).coalesce().to_dense(),
    "sparse_gradient": sparse_gradient,
    "sparse_round_trip": lambda x: x.to_sparse().cpu().to(x.device).clone(),
    "uint64": lambda x: torch.tensor([2**64 - 1], dtype=torch.uint64).to(x.device).clone(),
}


class TestKernels:
    @pytest.mark.parametrize("op", OPS.values(), ids=OPS)
    def test_op_equals_the_cpus(self, op):
        x = torch.randn(3, 4)
        result = op(x.to("sim:1"))
        assert result.device == torch.device("sim:1")
        assert_equal(result.cpu(), op(x))

    def test_transformer_gradients_equal_the_cpus(self):
        model, tokens = Transformer(2, 32), random_tokens(2, 16)
        expected = gradients(model, tokens)
        assert_equal(gradients(model.to("sim"), tokens.to("sim")), expected)

    def test_compiled_gradients_equal_eager_ones(self):
        model, tokens = Transformer(1, 8).to("sim"), random_tokens(2, 4, "sim")
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(gradients(compiled, tokens), gradients(model, tokens))

    @pytest.mark.parametrize("reentrant", [True, False])
    @pytest.mark.parametrize("autocast", [True, False])
    def test_checkpointing_replays_dropout(self, reentrant, autocast):
        layer = Transformer(1, 8, dropout=0.5).layers.to("sim")
        inputs = [torch.ones(2, 4, 8, device="sim", requires_grad=True) for _ in range(2)]
        runs = [layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)]
        for run, x in zip(runs, inputs, strict=True):
            torch.manual_seed(1)
            with torch.autocast("sim", torch.bfloat16) if autocast else contextlib.nullcontext():
                loss = run(x).square().sum()
            loss.backward()
        assert_equal(inputs[0].grad, inputs[1].grad)

    def test_autocast_chooses_precision_by_op(self):
        x = torch.ones(2, 2, device="sim")
        with torch.autocast("sim", torch.bfloat16):
            assert ((x @ x).dtype, (x @ x).softmax(0).dtype) == (torch.bfloat16, torch.float32)

    @pytest.mark.parametrize("other", ["cpu", "sim:1"])
    def test_mixing_devices_is_refused(self, other):
        with pytest.raises(RuntimeError, match="same device"):
            filled(2) + filled(2, other)

    def test_extension_op_with_only_a_cpu_kernel_is_refused(self):
        with torch.library._scoped_library("sim_test", "DEF") as library:
            library.define("double(Tensor x) -> Tensor")
            library.impl("double", lambda x: x * 2, "CPU")
            with pytest.raises(NotImplementedError, match="no kernel for the simulated device"):
                torch.ops.sim_test.double(filled(2))
