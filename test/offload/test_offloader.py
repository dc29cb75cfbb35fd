"""What leaves, when it comes back, and what the stats say."""

import pytest
import torch
from expecttest import assert_expected_inline

import torch_storage_ext as tse
from offload_support import Probe, chain, leaf, mlp, offloader_for

UNIT = 4096  # The bytes of each activation below.


def unit(device):
    return leaf(device, UNIT // 4)


def test_each_activation_byte_moves_once_and_no_other(device, tmp_path):
    model, x = mlp(device, layers=3), torch.randn(32, 64).to(device)
    table = torch.randn(32, 64).to(device)
    with offloader_for(device, tmp_path) as offloader:
        hidden = model(x)
        loss = (hidden * hidden * table).sum()  # Saves `hidden` twice.
    del hidden
    offloader.synchronize()
    loss.backward()
    stats = offloader.stats
    assert stats.bytes_offloaded == stats.bytes_restored == 6 * x.nbytes
    assert stats.bytes_kept == {"in use": x.nbytes + table.nbytes, "parameter": 2 * 64 * 64 * 4}


def test_retained_graph_is_read_again_but_not_written_again(device, tmp_path):
    with offloader_for(device, tmp_path) as offloader:
        loss = chain(unit(device), 10)
    for _ in range(2):
        offloader.synchronize()
        loss.backward(retain_graph=True)
    assert offloader.stats.bytes_offloaded == 10 * UNIT
    assert offloader.stats.bytes_restored == 20 * UNIT


def test_tensor_saved_again_by_backward_is_not_written_again(device, tmp_path):
    x = unit(device)
    with offloader_for(device, tmp_path) as offloader:
        loss = (x + 1).sin().sum()
        offloader.synchronize()
        (_slope,) = torch.autograd.grad(loss, x, create_graph=True)  # cos saves x + 1 again.
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded < 2 * UNIT


def test_newest_keep_bytes_stay(device, tmp_path):
    with offloader_for(device, tmp_path, keep_bytes=3 * UNIT, window_count=1) as offloader:
        loss = chain(unit(device), 10)
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded == 7 * UNIT
    assert offloader.stats.bytes_kept == {"newest": 3 * UNIT}
    node = loss.grad_fn.next_functions[0][0]
    for _ in range(3):
        assert node._saved_self is not None
        node = node.next_functions[0][0]
    assert offloader.stats.bytes_restored == 0


def test_storages_under_min_bytes_stay(device, tmp_path):
    with offloader_for(device, tmp_path, min_bytes=UNIT) as offloader:
        _loss = chain(unit(device), 2) + chain(leaf(device, 100), 3)
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded == 2 * UNIT
    assert offloader.stats.bytes_kept == {"small": 3 * 400}


def test_paused_block_keeps_its_tensors(device, tmp_path):
    with offloader_for(device, tmp_path) as offloader:
        losses = [chain(unit(device), 1)]
        with offloader.paused():
            losses.append(chain(unit(device), 2))
        losses.append(chain(unit(device), 4))
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded == 5 * UNIT
    assert offloader.stats.bytes_kept == {"paused": 2 * UNIT}


def test_activations_leave_during_the_forward_pass(device, tmp_path):
    with offloader_for(device, tmp_path) as offloader:
        _loss = chain(unit(device), 10)
        assert offloader.stats.bytes_offloaded == 9 * UNIT


def test_storage_leaves_after_a_long_time_in_use(device, tmp_path):
    with offloader_for(device, tmp_path) as offloader:
        residual = leaf(device, UNIT) + 1
        losses = [residual.sin().sum(), chain(unit(device), 50)]
        del residual
        losses.append(chain(unit(device), 2))
        assert offloader.stats.bytes_offloaded == (4 + 51) * UNIT


def test_storage_saved_by_two_offloaders_leaves_once(device, tmp_path):
    x = unit(device)
    with offloader_for(device, tmp_path) as outer:
        hidden = x + 1
        loss = hidden.sin().sum()
        with offloader_for(device, tmp_path) as inner:
            loss = loss + hidden.cos().sum()
    expected = (hidden.cos() - hidden.sin()).detach().cpu()
    del hidden
    outer.synchronize()
    assert (outer.stats.bytes_offloaded, inner.stats.bytes_offloaded) == (UNIT, 0)
    loss.backward()
    torch.testing.assert_close(x.grad.cpu(), expected)


def test_prefetch_runs_one_window_ahead_of_backward(device, tmp_path):
    restored_units = []
    offloader = offloader_for(device, tmp_path, window_bytes=3 * UNIT)
    hidden = unit(device)
    with offloader:
        for _ in range(6):
            hidden = Probe.apply(
                hidden,
                lambda _: restored_units.append(offloader.stats.bytes_restored // UNIT),
                hidden.detach() + 1,
            )
    offloader.synchronize()
    hidden.sum().backward()
    assert restored_units == [4, 5, 6, 6, 6, 6]


def test_stats_print_as_a_table():
    stats = tse.OffloadStats(3 << 30, 2 << 30, 1 << 30, stall_seconds=0.25)
    stats.bytes_kept.update({"small": 1 << 19, "parameter": 1 << 29, "paused": 0})
    assert_expected_inline(
        str(stats),
        """\
offloaded                    3,072.0 MiB
restored                     2,048.0 MiB
written to disk              1,024.0 MiB
kept: parameter                512.0 MiB
kept: small                      0.5 MiB
stalled                        0.250 s""",
    )


def test_transfers_are_named_ranges_in_the_profiler(tmp_path):
    offloader = offloader_for("cpu", tmp_path, window_bytes=1)
    with torch.profiler.profile(acc_events=True) as profile:
        with offloader:
            loss = chain(leaf("cpu", 1 << 20), 4)
        offloader.synchronize()
        loss.backward()
    names = {event.name for event in profile.events()}
    for name in ("offload", "prefetch", "fetch", "stall"):
        assert f"torch_storage_ext::{name}" in names


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"keep_bytes": -1}, ValueError, "keep_bytes must be a whole number, at least 0, not -1"),
        ({"min_bytes": "1MB"}, TypeError, "min_bytes must be a whole number, not '1MB'"),
        ({"window_bytes": 0}, ValueError, "window_bytes must be a whole number, at least 1"),
        ({"window_count": True}, TypeError, "window_count"),
        ({"host_bytes": 0.5}, ValueError, "host_bytes"),
        ({"host_bytes": float("nan")}, ValueError, "host_bytes"),
        ({"block_pool": "no"}, TypeError, "block_pool must be True or False, not 'no'"),
        ({"directory": 3}, TypeError, "directory must be a path or None, not 3"),
        ({"directory": "/no/such/place"}, FileNotFoundError, "spill files.*/no/such/place"),
        ({"directory": __file__}, NotADirectoryError, "spill files"),
    ],
)
def test_bad_argument_fails_at_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        tse.ActivationOffloader(**arguments)
