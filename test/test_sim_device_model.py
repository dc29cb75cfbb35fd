"""What a planner can learn from the simulated device: times, and the contexts it made."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import sim_device
from sim_device import Rates

pytestmark = pytest.mark.sim

MIB = 2**20
# With these rates a kernel takes one microsecond for each operation, and nothing else takes time.
ONLY_ARITHMETIC = Rates(1e6, 1e30, 1e30, 1e-30, 1e-30)


def filled(nbytes=MIB, device="sim"):
    return torch.ones(nbytes, dtype=torch.uint8, device=device)


def leaf(*shape):
    return torch.randn(shape).to("sim").requires_grad_()


def seconds(work):
    torch.accelerator.synchronize()
    began = sim_device.now()
    work()
    torch.accelerator.synchronize()
    return sim_device.now() - began


def flops(work):
    with sim_device.rates(ONLY_ARITHMETIC):
        return round(seconds(work) * ONLY_ARITHMETIC.flops_per_second)


class TestRates:
    def test_each_rate_applies_inside_its_block_only(self):
        x, host = torch.ones(64, 64, device="sim"), torch.empty(64, 64, pin_memory=True)
        works = [lambda: x @ x, x.neg, lambda: host.copy_(x)]
        before = [seconds(work) for work in works]
        with sim_device.rates(Rates(1e6, 1e7, 1e8, kernel_seconds=1e-3, launch_seconds=1e-2)):
            with sim_device.rates(Rates()):
                assert [seconds(work) for work in works] == pytest.approx(before)
            busy = [2 * 64**3 / 1e6, 2 * x.nbytes / 1e7, x.nbytes / 1e8]
            assert [seconds(work) - 11e-3 for work in works] == pytest.approx(busy)
        assert [seconds(work) for work in works] == pytest.approx(before)

    @pytest.mark.parametrize("bad", [0, -1, float("nan")])
    def test_a_rate_that_is_not_positive_is_refused(self, bad):
        with pytest.raises(ValueError, match="link_bytes_per_second must be above 0"):
            sim_device.rates(Rates(link_bytes_per_second=bad))

    @pytest.mark.parametrize("groups", [1, 2])
    @pytest.mark.parametrize("kind", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
    def test_convolution_costs_what_torch_counts_and_as_much_for_each_gradient(self, kind, groups):
        layer, x = kind(4, 6, 3, stride=2, groups=groups), torch.randn(2, 4, 9, 9)
        with FlopCounterMode(display=False) as counter:
            layer(x)
        forward = counter.get_total_flops()
        layer, x = layer.to("sim"), x.to("sim")
        assert flops(lambda: layer(x)) == forward
        assert flops(layer(x).sum().backward) == forward
        assert flops(layer(x.requires_grad_()).sum().backward) == 2 * forward


class TestAttention:
    @pytest.mark.parametrize(("causal", "products"), [(True, 1), (False, 2)])
    def test_it_is_fused_and_costs_its_matrix_products(self, causal, products):
        query, key, value = (leaf(2, 4, 16, 8) for _ in range(3))

        def attend():
            return F.scaled_dot_product_attention(query, key, value, is_causal=causal)

        assert "CudnnAttention" in attend().grad_fn.name()
        forward = products * 2 * query.numel() * 16
        assert flops(attend) == forward
        assert flops(attend().sum().backward) == 2.5 * forward

    @pytest.mark.parametrize(
        "options", [{"is_causal": True}, {"attn_mask": torch.eye(16) > 0}, {"dropout_p": 0.5}]
    )
    def test_gradients_equal_the_cpus(self, options):
        inputs = [torch.randn(2, heads, 16, 8) for heads in (4, 2, 2)]

        def gradients(device):
            torch.manual_seed(1)
            leaves = [x.detach().to(device).requires_grad_() for x in inputs]
            moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
            output = F.scaled_dot_product_attention(*leaves, enable_gqa=True, **moved)
            return torch.autograd.grad(output.square().sum(), leaves)

        torch.testing.assert_close(
            gradients("sim"), gradients("cpu"), rtol=0, atol=0, check_device=False
        )


def test_scaled_llama_takes_the_full_size_models_arithmetic_time():
    from sim_device import llama  # Importing transformers is slow, and few tests need it.

    model, tokens = llama.llama("sim", layers=1), llama.llama_tokens("sim")
    weights = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096 * 4096  # One layer, and the head.
    attention = 3.5 * 2 * (2 * 4096 * 4096) * 4096
    expected = (6 * weights * 2 * 4096 + attention) / 600e12
    rates = ONLY_ARITHMETIC._replace(flops_per_second=llama.h100_rates().flops_per_second)
    with sim_device.rates(rates):
        taken = seconds(lambda: llama.llama_loss(model, tokens).backward())
    assert taken == pytest.approx(expected, rel=1e-3)


class TestTimedEvents:
    FILL_SECONDS = 2e-6 + 2 * 16 * MIB / 1e12  # An op in place counts as reading its tensor too.

    def test_elapsed_time_is_refused_until_both_are_complete(self):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        start.record()
        filled(16 * MIB)
        end.record()
        with pytest.raises(RuntimeError, match="must be completed"):
            start.elapsed_time(end)
        end.synchronize()
        assert start.elapsed_time(end) == pytest.approx((1e-6 + self.FILL_SECONDS) * 1e3)

    def test_an_event_that_is_recorded_again_moves_but_an_earlier_wait_does_not(self):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        side = torch.Stream()
        start.record()
        filled(16 * MIB)
        end.record()
        side.wait_event(end)
        end.synchronize()
        once = start.elapsed_time(end)
        filled(16 * MIB)
        end.record()
        assert side.query()
        assert not end.query()
        end.synchronize()
        assert start.elapsed_time(end) == pytest.approx(2 * once)

    def test_a_wait_for_another_stream_counts_between_two_events(self):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        with torch.Stream() as side:
            filled(16 * MIB)
        start.record()
        torch.accelerator.current_stream().wait_stream(side)
        end.record()
        end.synchronize()
        assert start.elapsed_time(end) == pytest.approx(self.FILL_SECONDS * 1e3)


def in_new_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def after_a_guard(work):
    """The guard leaves the thread on device 1, and device 0 as the one to go back to."""
    filled(1, "sim:1")
    work()


def on_device_1(work):
    torch.accelerator.set_device_index(1)
    work()


class TestContexts:
    @pytest.fixture(autouse=True)
    def rank_1(self):
        with torch.accelerator.device_index(1):
            sim_device.reset_counters()
            yield

    def test_training_touches_only_its_own_device(self):
        assert sim_device.touched_devices() == set()
        with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="sim"):
            leaf(4).exp().sum().backward()
        torch.accelerator.synchronize()
        assert sim_device.touched_devices() == {1}

    @pytest.mark.parametrize(
        "use",
        [
            lambda: torch.accelerator.set_device_index(0),
            lambda: torch.accelerator.synchronize(0),
            lambda: torch.Stream("sim:0"),
            lambda: torch.empty(1, device="sim:0"),
        ],
        ids=["set_device", "synchronize", "stream", "allocate"],
    )
    def test_using_another_device_touches_it(self, use):
        use()
        assert 0 in sim_device.touched_devices()

    @pytest.mark.parametrize(
        ("use", "switches_back"),
        [
            (lambda events: events.clear(), True),
            (lambda events: events[0].record(torch.accelerator.current_stream(1)), True),
            (lambda events: events[0].wait(torch.accelerator.current_stream(1)), True),
            (lambda events: events[0].synchronize(), False),
            (lambda events: events[0].query(), False),
        ],
        ids=["destroy", "record", "wait", "synchronize", "query"],
    )
    def test_an_event_touches_device_0_from_a_thread_that_never_set_its_own(
        self, use, switches_back
    ):
        def touched(run):
            events = [torch.accelerator.current_stream().record_event()]
            sim_device.reset_counters()
            in_new_thread(lambda: run(lambda: use(events)))
            return sim_device.touched_devices()

        assert 0 in touched(lambda work: work())
        assert (0 in touched(after_a_guard)) == switches_back
        assert touched(on_device_1) == {1}
