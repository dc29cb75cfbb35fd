"""The limit holds, and memory to spare is used. Simulated bytes and times are exact."""

import contextlib
import copy
import sys

import pytest
import torch

import sim_device
import torch_storage_ext as tse
from budget_support import REPLAYS_OPS, needs_replay
from offload_support import MIB, Probe, assert_identical, gradients, leaf
from sim_device import llama
from sim_device.fused import fuse
from sim_device.transformer import Transformer, random_tokens
from support import run_code

PLAIN = contextlib.nullcontext()


@pytest.fixture
def model():
    with llama.h100():
        yield llama.llama("sim", layers=4)


def tokens(batch=2, length=64):
    return torch.randint(100, (batch, length), generator=torch.Generator().manual_seed(length)).to(
        "sim"
    )


def watched(work):
    """The peak while `work` runs."""
    torch.accelerator.reset_peak_memory_stats()
    work()
    return torch.accelerator.max_memory_allocated()


def step(context, model, batch):
    with context:
        loss = llama.llama_loss(model, batch)
    loss.backward()


def steady(context, model):
    for _ in range(4):
        model.zero_grad()
        yield watched(lambda: step(context, model, tokens(length=128)))


def changing_sizes(context, model):
    for size in [(2, 32), (2, 32), (2, 96), (1, 48), (2, 96), (4, 64), (2, 16), (2, 128), (4, 64)]:
        model.zero_grad()
        yield watched(lambda size=size: step(context, model, tokens(*size)))


def accumulation_with_adam(context, model):
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            yield watched(lambda: step(context, model, tokens(4, 128)))
        optimizer.step()


def live_graphs(context, model, schedule):
    """`schedule` gives each step's number of graphs, and whether they share a backward pass."""

    def work(count, together):
        losses = []
        for _ in range(count):
            with context:
                losses.append(llama.llama_loss(model, tokens(length=96)))
        for loss in [sum(losses)] if together else losses:
            loss.backward()

    for count, together in schedule:
        model.zero_grad()
        yield watched(lambda count=count, together=together: work(count, together))


def several_live_graphs(context, model):
    schedule = [(1, True), (1, True), (2, True), (2, False), (3, False), (3, True)]
    return live_graphs(context, model, schedule)


def alternating_graphs(context, model):
    return live_graphs(context, model, [(1, True), (3, True)] * 3)


def alternating_depths(context, model):
    for depth in (1, 4, 1, 4, 1, 4):
        model.zero_grad()
        model.config.num_hidden_layers = depth
        yield watched(lambda: step(context, model, tokens(4, 128)))


def first_op_on_a_side_stream(context, model):
    """As in DDP, when the inputs are on the CPU."""
    side, batch = torch.Stream(), tokens(length=128)

    def work():
        with context:
            side.wait_stream(torch.accelerator.current_stream())
            with side:
                moved = batch + 0
            torch.accelerator.current_stream().wait_stream(side)
            moved.record_stream(torch.accelerator.current_stream())
            loss = llama.llama_loss(model, moved)
        loss.backward()

    for _ in range(4):
        model.zero_grad()
        yield watched(work)


def loss_outside_the_block(context, model):
    def work():
        with context:
            hidden = model.model(tokens(length=128)).last_hidden_state
        hidden.float().repeat(1, 1, 4).square().mean().backward()

    for _ in range(4):
        model.zero_grad()
        yield watched(work)


def backward_inside_one_long_block(context, model):
    with context:
        yield from steady(PLAIN, model)


@pytest.mark.sim
@pytest.mark.parametrize("offload", [True, pytest.param(False, marks=needs_replay)])
@pytest.mark.parametrize(
    "training",
    [
        steady,
        changing_sizes,
        accumulation_with_adam,
        several_live_graphs,
        alternating_graphs,
        alternating_depths,
        first_op_on_a_side_stream,
        # With copies alone, its first step passes the limit, as docs/budget.md says.
        pytest.param(loss_outside_the_block, marks=needs_replay),
        backward_inside_one_long_block,
    ],
)
def test_limit_holds_in_every_step(training, offload, model):
    weights = copy.deepcopy(model).cpu().state_dict()
    base = torch.accelerator.memory_allocated()
    limit = base + int(0.6 * (max(training(PLAIN, model)) - base))
    expected = [grad.cpu() for grad in gradients(model) if grad is not None]
    model.zero_grad()
    model.load_state_dict(weights)
    budget = tse.MemoryBudget(limit, offload=offload, min_bytes=llama.MIN_BYTES)
    peaks = list(training(budget, model))
    assert 0.9 * limit < max(peaks) <= limit
    assert_identical([grad.cpu() for grad in gradients(model) if grad is not None], expected)


@pytest.mark.sim
def test_peak_counter_is_left_alone_and_need_not_be_reset(model):
    base = torch.accelerator.memory_allocated()
    limit = base + int(0.5 * (max(steady(PLAIN, model)) - base))
    model.zero_grad()
    sim_device.empty_caches()
    high = watched(lambda: torch.empty(1 << 28, dtype=torch.uint8, device="sim"))
    sim_device.empty_caches()
    budget = tse.MemoryBudget(limit, min_bytes=llama.MIN_BYTES)
    # The counter cannot show that the limit holds, so a card that strands nothing does.
    with sim_device.expandable_segments(), sim_device.capacity(limit):
        for _ in range(3):
            model.zero_grad()
            step(budget, model, tokens(length=128))
    assert torch.accelerator.max_memory_allocated() == high


@pytest.mark.sim
@pytest.mark.parametrize("training", [steady, accumulation_with_adam, changing_sizes])
def test_when_everything_fits_nothing_moves_after_the_first_steps(training, model):
    budget = tse.MemoryBudget(int(1.03 * max(training(PLAIN, model))), min_bytes=llama.MIN_BYTES)
    list(training(budget, model))
    moved = budget.stats.bytes_offloaded, budget.stats.bytes_recomputed
    list(training(budget, model))
    assert (budget.stats.bytes_offloaded, budget.stats.bytes_recomputed) == moved
    assert moved > (0, 0) or not REPLAYS_OPS  # A copy that is called off does not count.


@pytest.mark.sim
@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot give the device's capacity")
def test_no_limit_is_what_the_device_can_give(model):
    capacity = max(steady(PLAIN, model)) * 3 // 4
    model.zero_grad()
    sim_device.empty_caches()
    with sim_device.capacity(capacity):
        peaks = list(steady(tse.MemoryBudget(min_bytes=llama.MIN_BYTES), model))
        reserved = torch.accelerator.max_memory_reserved()
        with pytest.raises(torch.OutOfMemoryError):
            list(steady(PLAIN, model))
    assert max(peaks) <= 0.9 * capacity < reserved
    # Copies alone leave more holes than a first step allows for.
    assert reserved <= 0.95 * capacity or not REPLAYS_OPS


@pytest.mark.sim
@pytest.mark.parametrize("share", [0.3, 0.45, 0.5])
def test_first_step_leaves_room_for_a_loss_whose_head_looks_like_a_layer(share, model):
    fuse(model)
    step(PLAIN, model, tokens(length=128))
    resident = torch.accelerator.memory_allocated()
    plain = watched(lambda: step(PLAIN, model, tokens(length=128)))
    limit = int(resident + share * (plain - resident))
    assert watched(lambda: step(llama.budget(limit), model, tokens(length=128))) <= limit


@pytest.mark.sim
def test_limit_that_cannot_be_met_warns_once_and_runs_in_the_least_memory(model):
    least = max(steady(tse.MemoryBudget(0, min_bytes=llama.MIN_BYTES), model))
    message = r"limit of 1.0 MiB.*peak was [\d.]+ MiB, in the backward pass. Weights and state"
    with pytest.warns(RuntimeWarning, match=message) as caught:
        peak = max(steady(tse.MemoryBudget("1MiB", min_bytes=llama.MIN_BYTES), model))
    assert len(caught) == 1
    assert peak == pytest.approx(least, rel=0.002)  # A reused block may be a little too large.
    assert least < 0.55 * max(steady(PLAIN, model))


@pytest.mark.sim
@pytest.mark.filterwarnings("ignore:MemoryBudget could not keep")
def test_little_is_recomputed_for_a_limit_that_the_weights_pass_if_gradients_set_the_peak(model):
    def third_step(limit):
        budget = llama.budget(limit)
        for _ in range(3):
            model.zero_grad()
            peak = watched(lambda: step(budget, model, tokens(1, 16)))
        return peak, budget.report().recomputed_bytes + budget.report().offloaded_bytes

    model.gradient_checkpointing_enable({"use_reentrant": False})
    (least, all_moved), (peak, moved) = third_step(0), third_step("1MiB")
    assert moved < 0.05 * all_moved
    assert peak <= 1.01 * least


@pytest.mark.sim
def test_warning_does_not_count_activations_made_before_the_first_save_as_state():
    x, _weights = leaf("sim", 1), torch.ones(MIB, device="sim")
    with tse.MemoryBudget(1) as budget:  # A compiled model saves like this, all at its end.
        loss = Probe.apply(x, lambda *_: None, *(torch.ones(MIB, device="sim") for _ in range(4)))
    budget.synchronize()
    with pytest.warns(RuntimeWarning, match="the step take 4.0 MiB of it"):
        loss.backward()


@pytest.mark.sim
@pytest.mark.parametrize(
    ("link", "recompute", "offloaded", "recomputed"),
    [
        (300, True, (0.8, 1), (0, 0.2)),
        pytest.param(3, True, (0, 0.2), (0.8, 1), marks=needs_replay),
        (3, False, (1, 1), (0, 0)),
    ],
)
def test_choice_follows_the_measured_link(link, recompute, offloaded, recomputed, model):
    limit = max(steady(PLAIN, model)) * 2 // 3
    budget = tse.MemoryBudget(limit, recompute=recompute, min_bytes=llama.MIN_BYTES)
    with llama.h100(link):
        list(steady(budget, model))
        budget.stats.bytes_offloaded = budget.stats.bytes_recomputed = 0
        assert max(steady(budget, model)) <= limit
    total = budget.stats.bytes_offloaded + budget.stats.bytes_recomputed
    assert offloaded[0] <= budget.stats.bytes_offloaded / total <= offloaded[1]
    assert recomputed[0] <= budget.stats.bytes_recomputed / total <= recomputed[1]


@pytest.mark.sim
def test_limit_is_for_each_device_and_not_for_the_cpu():
    models = [Transformer(4, 32, dropout=0.1).to(f"sim:{index}") for index in range(2)]

    def peaks(context):
        for _ in range(3):
            with context:
                losses = [model(random_tokens(4, 32, f"sim:{i}")) for i, model in enumerate(models)]
                on_cpu = torch.ones(1 << 16, requires_grad=True).exp().sin().sum()
            (sum(loss.cpu() for loss in losses) + on_cpu).backward()
        return [torch.accelerator.max_memory_allocated(index) for index in range(2)]

    limit = max(peaks(PLAIN)) * 2 // 3
    for index in range(2):
        torch.accelerator.reset_peak_memory_stats(index)
    budget = tse.MemoryBudget(limit, min_bytes=1024)
    assert all(0.8 * limit < peak <= limit for peak in peaks(budget))
    assert budget.stats.bytes_to_disk == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_limit_bounds_the_resident_memory_of_a_cpu_model(tmp_path):
    run_code(
        f"""
        import contextlib, warnings, torch, torch_storage_ext as tse
        from offload_support import MIB, gradients, mlp

        def resident(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0]) * 1024

        def train(context):
            open("/proc/self/clear_refs", "w").write("5")
            for rows in (8192, 8192, 4096, 8192):
                model.zero_grad()
                with context:
                    loss = model(x[:rows]).square().sum()
                loss.backward()
            return resident("VmHWM:"), gradients(model)

        warnings.simplefilter("error")
        model, x = mlp("cpu", layers=30, width=64), torch.randn(8192, 64)  # It saves 120 MiB.
        model(x[:512]).sum().backward()
        limit, results = resident("VmRSS:") + 85 * MIB, []
        for offload in (True, False) if {REPLAYS_OPS} else (True,):
            budget = tse.MemoryBudget(limit, offload=offload, directory={str(tmp_path)!r})
            results.append(train(budget))
            assert limit - 25 * MIB < results[-1][0] <= limit, (results[-1][0] - limit) / MIB
        peak, expected = train(contextlib.nullcontext())
        assert peak > limit
        assert all(torch.equal(a, b) for _, grads in results for a, b in zip(grads, expected))
        """
    )
