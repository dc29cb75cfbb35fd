"""`report()`: one step's peak, the fates of what it saved, and the time that it lost."""

import pickle
import re
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sim_device
import torch_storage_ext as tse
from offload_support import Plain, Probe, chain, leaf, no_cycle_collector, offloader_for
from torch_storage_ext.offload._disk import spill_file

SIZE = 1 << 18
UNIT = SIZE * 4


def step(context, x, length=8):
    x.grad = None
    with context:
        loss = chain(x, length)
    context.synchronize()
    loss.backward()


def fates(report):
    return report.kept_bytes, report.offloaded_bytes, report.recomputed_bytes


def row(report, label):
    """A row's figure, in bytes or seconds, and its remark."""
    pattern = rf"^ *{label}.*? ([\d.,]+) (bytes|KiB|MiB|GiB|ms) *(.*)$"
    figure, unit, remark = re.search(pattern, str(report), re.MULTILINE).groups()
    scale = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "ms": 1e-3}[unit]
    return float(figure.replace(",", "")) * scale, remark


@pytest.mark.parametrize(
    "kind",
    [tse.ActivationOffloader, tse.MemoryBudget],
)
def test_there_is_no_report_until_backward_has_finished(kind, device):
    context = kind()
    with context:
        loss = chain(leaf(device, SIZE), 2)
    with pytest.raises(RuntimeError, match="no step has finished yet"):
        context.report()
    loss.backward()
    assert isinstance(context.report(), tse.StepReport)


def test_it_describes_the_last_step_and_never_changes(device, tmp_path):
    offloader, x = offloader_for(device, tmp_path, keep_bytes=2 * UNIT), leaf(device, SIZE)
    step(offloader, x, 8)
    first = offloader.report()
    text = str(first)
    with offloader:
        unfinished = chain(x, 5)
    assert str(offloader.report()) == text
    offloader.synchronize()
    unfinished.backward()
    assert fates(offloader.report()) == (2 * UNIT, 3 * UNIT, 0)
    assert fates(first) == (2 * UNIT, 6 * UNIT, 0)
    assert str(first) == str(pickle.loads(pickle.dumps(first))) == text


@pytest.mark.parametrize("min_bytes", [0, 2 * UNIT])
def test_each_storage_counts_once_and_parameters_do_not(min_bytes, device, tmp_path):
    offloader = offloader_for(device, tmp_path, min_bytes=min_bytes)
    weight = nn.Parameter(leaf(device, SIZE).detach())
    with offloader:
        hidden = weight + 1
        with offloader.paused():
            loss = hidden.cos().sum()
        loss = loss + (hidden * weight).sum() + hidden[:7].sin().sum() + weight[1:].sin().sum()
        with offloader.paused():
            loss = loss + hidden.sin().sum()
    loss.backward()
    assert fates(offloader.report()) == (UNIT, 0, 0)


def test_a_storage_in_use_counts_once_and_whole(device, tmp_path):
    offloader = offloader_for(device, tmp_path)
    weight, dataset = nn.Parameter(leaf(device, SIZE).detach()), leaf(device, 4, SIZE).detach()
    with offloader:
        loss = (weight * dataset[0]).sum() + (weight * dataset[0]).sum()
    with offloader:
        loss = loss + (weight * dataset[3]).sum()
    loss.backward()
    report = offloader.report()
    assert fates(report) == (4 * UNIT, 0, 0)
    assert row(report, "in use") == (4 * UNIT, f"1 x float32[{SIZE}] for mul, in a larger storage")


def test_a_sparse_tensor_counts_once():
    offloader, x = tse.ActivationOffloader(), nn.Parameter(torch.randn(64, 4))
    matrix = torch.eye(64).to_sparse()
    with offloader:
        loss = (matrix @ x + matrix @ x).sum()
    loss.backward()
    assert 2 * offloader.report().kept_bytes == offloader.stats.bytes_kept["unsupported"] > 0


def test_a_budget_reports_all_three_fates(device):
    """No fate rests on a timing: at this limit every region runs again, and cumsum never does."""
    budget, x = tse.MemoryBudget(0), leaf(device, SIZE)
    for _ in range(2):
        before = budget.stats.bytes_offloaded
        with budget:
            hidden = x
            for _ in range(6):
                hidden = checkpoint(lambda t: t.cos().exp(), hidden.cumsum(0), use_reentrant=False)
            loss = hidden[:4].clone().sin().sum()
            del hidden
        budget.synchronize()
        loss.backward()
    report = budget.report()
    assert fates(report) == (16, 6 * UNIT, 6 * UNIT)
    assert report.offloaded_bytes == budget.stats.bytes_offloaded - before
    method = "by the clock" if device == "cpu" else "estimated from the forward pass"
    assert row(report, "recomputing")[1] == method


def test_a_second_backward_pass_belongs_to_the_same_step(device, tmp_path):
    offloader = offloader_for(device, tmp_path)
    with offloader:
        loss = chain(leaf(device, SIZE), 4)
    offloader.synchronize()
    loss.backward(retain_graph=True)
    loss.backward()
    assert fates(offloader.report()) == (0, 4 * UNIT, 0)


def test_it_finds_the_peak_and_divides_it(device, tmp_path):
    def spike(_saved):
        torch.ones(64 * SIZE, device=device)

    offloader = offloader_for(device, tmp_path, keep_bytes=100 * UNIT)
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
    with offloader:
        hidden = leaf(device, SIZE) + 1
        for _ in range(15):
            hidden = hidden.sin()
        loss = Probe.apply(hidden, spike, hidden).sum()
        del hidden
    loss.backward()
    report = offloader.report()
    assert row(report, "Peak on")[1] == "in the backward pass, at Probe"
    assert row(report, "saved activations")[0] == 16 * UNIT
    assert row(report, "temporaries")[0] == pytest.approx(64 * UNIT, rel=0.1)
    assert row(report, "newest") == (14 * UNIT, f"14 x float32[{SIZE}] from sin")
    assert report.plain_peak_bytes == report.peak_bytes
    assert "`keep_bytes` covers them all" in str(report)


def test_a_storage_that_is_read_on_its_way_out_counts_once(device, tmp_path):
    offloader, x = offloader_for(device, tmp_path), leaf(device, 16 * SIZE)
    with offloader:
        loss = x.exp().sum()
    loss.backward()
    report = offloader.report()
    assert report.offloaded_bytes == 16 * UNIT
    [facts] = report._steps
    assert max(interval.saved_bytes for interval in facts.timeline) == 16 * UNIT
    assert min(interval.freed_bytes for interval in facts.timeline) == 0


def test_peaks_match_the_allocators_own(accelerator):
    x = leaf(accelerator, SIZE)
    offloader, peaks = tse.ActivationOffloader(), []
    for context in (offloader, Plain()):
        x.grad = None
        torch.accelerator.reset_peak_memory_stats()
        step(context, x, 32)
        peaks.append(torch.accelerator.max_memory_allocated())
    report = offloader.report()
    assert report.peak_bytes == peaks[0]
    assert report.plain_peak_bytes == pytest.approx(peaks[1], abs=2 * UNIT)
    assert "at most" not in str(report)

    step(offloader, x, 32)  # torch's counter still shows the plain peak, and must not change.
    assert (
        peaks[0]
        <= offloader.report().peak_bytes
        < peaks[1]
        == torch.accelerator.max_memory_allocated()
    )
    assert "at most" in str(offloader.report())


def test_each_device_is_described(accelerator, tmp_path):
    offloader = tse.ActivationOffloader(directory=tmp_path)
    devices = ["cpu", *(f"{accelerator}:{i}" for i in range(torch.accelerator.device_count()))]
    for used in (devices, devices[1:2]):
        with offloader:
            loss = sum(chain(leaf(device, SIZE), 3).cpu() for device in used)
        offloader.synchronize()
        loss.backward()
        assert re.findall(r"Peak on (\S+)", str(offloader.report())) == used
        assert offloader.report().offloaded_bytes == 3 * UNIT * len(used)


@pytest.mark.sim
def test_the_wait_for_copies_is_the_time_that_the_step_lost():
    x, seconds = leaf("sim", SIZE), []
    offloader = tse.ActivationOffloader()
    with sim_device.rates(sim_device.Rates(link_bytes_per_second=1e9)):
        for context in (Plain(), offloader, offloader):
            torch.accelerator.synchronize()
            began = sim_device.now()
            step(context, x, 24)
            torch.accelerator.synchronize()
            seconds.append(sim_device.now() - began)
    lost, method = row(offloader.report(), "waiting for copies")
    assert method == "by timed events"
    assert lost == pytest.approx(seconds[2] - seconds[0], rel=0.05)


@pytest.mark.sim
def test_it_says_which_waits_it_could_not_time():
    blocking, brief = tse.ActivationOffloader(use_streams=False), tse.ActivationOffloader()
    for context in (blocking, brief, brief):
        step(context, leaf("sim", SIZE // 4))
        torch.accelerator.synchronize()
    assert re.search("waiting for copies +unknown", str(blocking.report()))
    assert "leaving out copies" in row(brief.report(), "waiting for copies")[1]


def test_the_wait_for_the_disk_is_that_of_the_step(tmp_path):
    offloader, x = offloader_for("cpu", tmp_path, window_count=1), leaf("cpu", SIZE)
    step(offloader, x)
    before = offloader.stats.stall_seconds = 100.0
    step(offloader, x)
    waited = offloader.stats.stall_seconds - before
    assert row(offloader.report(), "waiting for the disk")[0] == pytest.approx(waited, abs=1e-4)


def test_what_could_not_be_written_counts_as_kept(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("no space left")
        yield

    monkeypatch.setattr(spill_file.SpillFile, "write", full)
    offloader = offloader_for("cpu", tmp_path)
    with pytest.warns(RuntimeWarning, match="could not write"):
        step(offloader, leaf("cpu", SIZE))
    assert fates(offloader.report()) == (8 * UNIT, 0, 0)
    assert "8.0 MiB could not be written" in str(offloader.report())


def test_a_long_step_keeps_exact_totals_in_bounded_lists():
    offloader, count = tse.ActivationOffloader(), 20_000
    with offloader:
        loss = chain(leaf("cpu", 1000), 1) + chain(leaf("cpu", 1), count)
    loss.backward()
    report = offloader.report()
    assert report.kept_bytes == 4000 + 4 * count
    assert "1 x float32[1000]" in str(report)
    [facts] = report._steps
    assert len(facts.storages) < count
    assert len(facts.timeline) <= 4096
    assert max(interval.peak_bytes for interval in facts.timeline) == report.peak_bytes


def test_it_keeps_no_tensor_or_graph_alive():
    budget = tse.MemoryBudget()
    with no_cycle_collector():
        x = leaf("cpu", SIZE)
        with budget:
            loss = x.sin().exp().sum()
        loss.backward(retain_graph=True)
        report, alive = budget.report(), [weakref.ref(x), weakref.ref(x.untyped_storage())]
        del x, loss
        assert [reference() for reference in alive] == [None, None]
    assert report.kept_bytes > 0


def test_plot_writes_a_picture_or_says_what_to_install(tmp_path, monkeypatch):
    offloader = tse.ActivationOffloader()
    step(offloader, leaf("cpu", SIZE))
    offloader.report().plot(tmp_path / "step.svg")
    picture = (tmp_path / "step.svg").read_text()
    assert all(text in picture for text in ("cpu: peak", "saved activations", "backward"))

    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        offloader.report().plot(tmp_path / "other.png")
