"""Kernels on the simulated device can address pinned memory, and pay the link for it."""

import pytest
import torch
import torch.nn.functional as F

import sim_device
from sim_device import Rates, llama

pytestmark = pytest.mark.sim

# A byte takes a second to cross the link, and nothing else takes time.
ONLY_THE_LINK = Rates(1e30, 1e30, 1, 1e-30, 1e-30)


@pytest.fixture
def at_home():
    kept = []

    def move(tensor):
        tensor = tensor.to("sim")
        kept.append(sim_device.move_home(tensor))
        return tensor

    yield move
    torch.accelerator.synchronize()


def seconds(work):
    torch.accelerator.synchronize()
    with sim_device.rates(ONLY_THE_LINK):
        began = sim_device.now()
        work()
        torch.accelerator.synchronize()
        return round(sim_device.now() - began)


def link_bytes(work):
    """To the device, and to the host."""
    sim_device.reset_counters()
    work()
    return sim_device.counters().bytes_to_device, sim_device.counters().bytes_to_host


def ones(nbytes, **where):
    return torch.ones(nbytes, dtype=torch.uint8, **where)


def test_tensor_keeps_its_device_and_views_and_leaves_the_card():
    assert torch.sim.addresses_pinned_memory
    before = torch.sim.memory_allocated()
    x = torch.arange(6.0, device="sim")
    view = x[2:]
    home = sim_device.move_home(x)
    assert (x.device.type, torch.sim.memory_allocated()) == ("sim", before)
    view.neg_()
    torch.accelerator.synchronize()
    assert home.view(torch.float32).tolist() == [0, 1, -2, -3, -4, -5]


@pytest.mark.parametrize(
    "op",
    [
        lambda x, y: x @ y.t(),
        lambda x, y: x.mul_(y),
        lambda x, y: torch.add(y, y, out=x),
        lambda x, y: x.copy_(y),
        lambda x, y: y.copy_(x.t()),
        lambda x, y: x.copy_(torch.eye(8)),
        lambda x, y: x.to(torch.bfloat16),
        lambda x, y: x.resize_(9, 8)[:8],
        lambda x, y: x[y.argmax(0)],
        lambda x, y: F.layer_norm(y, [8], x[0], x[1]),
        lambda x, y: F.conv2d(y[None], x.view(4, 1, 4, 4)),
        lambda x, y: F.scaled_dot_product_attention(y[None, None], x[None, None], x[None, None]),
    ],
)
def test_op_gives_what_it_gives_on_the_card(op, at_home):
    x, y = torch.randn(2, 8, 8).unbind()
    moved, stayed = at_home(x), x.to("sim")
    assert torch.equal(op(moved, y.to("sim")).cpu(), op(stayed, y.to("sim")).cpu())
    assert torch.equal(moved[:8].cpu(), stayed[:8].cpu())


def test_host_memory_that_is_not_pinned_is_an_illegal_access():
    x = ones(64, device="sim")
    torch.ops.sim_device.point_at(x, ones(64))
    with pytest.raises(RuntimeError, match="host memory that is not pinned"):
        x.neg()


class TestRaces:
    def test_kernel_races_with_a_copy_into_its_home_and_with_host_code(self):
        x, other = ones(64, device="sim"), ones(64, device="sim")
        home = sim_device.move_home(x)
        x.neg()
        sim_device.host_access(home, write=True)
        with torch.Stream():
            home.copy_(other)
        by_host, by_copy = sim_device.take_reports()
        assert by_host.startswith("race: host code")
        assert by_copy.startswith("race: a copy to the host")
        torch.accelerator.synchronize()

    def test_recording_a_stream_does_nothing_so_a_free_must_wait_for_kernels(self):
        x = ones(64, device="sim")
        sim_device.move_home(x)
        with torch.Stream() as side:
            x.neg_()
        x.record_stream(side)
        assert sim_device.take_reports() == []
        del x
        reports = sim_device.take_reports()
        assert reports
        assert all(each.startswith("unsafe free: pinned memory") for each in reports)


class TestTime:
    def test_reads_and_writes_take_their_own_directions_at_once(self, at_home):
        x, y = at_home(ones(100)), ones(100, device="sim")
        works = [x.neg, lambda: torch.neg(y, out=x), x.neg_]
        assert [link_bytes(work) for work in works] == [(100, 0), (0, 100), (100, 100)]
        assert sim_device.counters().kernel_link_bytes == 200
        assert [seconds(work) for work in works] == [100, 100, 100]

    def test_plain_copy_to_or_from_home_takes_the_copy_engine(self, at_home):
        x, y = at_home(ones(100)), ones(100, device="sim")
        assert link_bytes(lambda: (y.copy_(x), x[:30].copy_(y[:30]))) == (100, 30)
        assert sim_device.counters().kernel_link_bytes == 0

    @pytest.mark.parametrize(("to_device", "total"), [(True, 400), (False, 300)])
    def test_kernel_delays_a_copy_only_in_the_same_direction(self, to_device, total, at_home):
        x, host = at_home(ones(100)), ones(300, pin_memory=True)

        def work():
            x.neg()
            with torch.Stream():
                card = torch.empty_like(host, device="sim")
                to, source = (card, host) if to_device else (host, card)
                to.copy_(source, non_blocking=True)

        assert seconds(work) == total

    def test_kernel_gets_half_of_a_busy_link_and_later_copies_pay_for_it(self, at_home):
        x, host, side = at_home(ones(100)), ones(1000, pin_memory=True), torch.Stream()

        def work():
            began = sim_device.now()
            with side:
                host.to("sim", non_blocking=True)
            x.neg().sum().item()
            assert round(sim_device.now() - began) == 200
            with side:
                host.to("sim", non_blocking=True)

        assert seconds(work) == 2100

    @pytest.mark.parametrize(("tokens", "passes"), [(1, 1), (128, 1), (1024, 8)])
    def test_product_reads_its_weight_for_each_tile_and_its_bias_once(
        self, tokens, passes, at_home
    ):
        weight, bias = at_home(torch.ones(8, 16)), at_home(torch.ones(8))
        x = torch.ones(tokens, 16, device="sim")
        crossed = link_bytes(lambda: F.linear(x, weight, bias))
        assert crossed == (passes * weight.nbytes + bias.nbytes, 0)

    def test_miniature_product_makes_as_many_passes_as_the_full_one(self, at_home):
        weight, x = at_home(torch.ones(8, 8)), torch.ones(8192 // llama.SCALE, 8, device="sim")
        with sim_device.rates(llama.h100_rates()):
            assert link_bytes(lambda: x @ weight) == (64 * weight.nbytes, 0)

    def test_convolution_reads_its_filters_for_each_tile(self, at_home):
        weight, x = at_home(torch.ones(4, 2, 1, 1)), torch.ones(1, 2, 32, 32, device="sim")
        assert link_bytes(lambda: F.conv2d(x, weight)) == (8 * weight.nbytes, 0)

    @pytest.mark.parametrize(
        "look_up",
        [
            lambda table, rows: F.embedding(rows, table),
            lambda table, rows: table.index_select(0, rows),
            lambda table, rows: table[rows],
            lambda table, rows: table.gather(0, rows[:, None].expand(-1, 16)),
        ],
    )
    def test_lookup_pays_only_for_its_rows(self, look_up, at_home):
        table, rows = at_home(torch.ones(1000, 16)), torch.tensor([5, 900, 5], device="sim")
        assert link_bytes(lambda: look_up(table, rows)) == (3 * table[0].nbytes, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_adamw_makes_one_trip_of_its_state_and_gives_the_cpus_bits(dtype):
    def stepped(device):
        torch.manual_seed(0)
        weights = [torch.randn(64, n).to(device, dtype).requires_grad_() for n in (3, 5)]
        for weight in weights:
            weight.grad = weight.detach() * 2
        optimizer = torch.optim.AdamW(weights, fused=True)
        optimizer.step()
        return weights, optimizer

    (weights, optimizer), (expected, plain) = stepped("sim"), stepped("cpu")
    moments = [
        each[name] for each in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")
    ]
    nbytes = sum(sim_device.move_home(each).nbytes for each in moments)
    assert link_bytes(optimizer.step) == (nbytes, nbytes)
    assert seconds(optimizer.step) == nbytes
    plain.step(), plain.step()
    assert all(map(torch.equal, (each.cpu() for each in weights), expected))
