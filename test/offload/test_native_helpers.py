"""The native functions behind the offloader."""

import sys

import pytest

from support import run_code
from torch_storage_ext import _C


def test_finalizer_finishes_an_interrupted_callback_and_passes_the_interrupt_on():
    calls = []

    def callback():
        calls.append(len(calls))
        if len(calls) == 1:
            raise KeyboardInterrupt

    def drop_and_go_on():
        _C.finalizer(callback)
        for _ in range(1000):
            pass

    with pytest.raises(KeyboardInterrupt):
        drop_and_go_on()
    assert calls == [0, 1]


def test_finalizer_reports_a_callback_that_always_fails(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))
    _C.finalizer(lambda: 1 / 0)
    assert reported == [ZeroDivisionError]


def test_many_calls_leak_no_reference_or_memory():
    code = """
        import os, torch
        from leak_check import CALLS, FAILING_CALLS, assert_calls_leak_nothing
        from torch_storage_ext import _C, storage_use_count

        x, bad = torch.ones(4), object()
        packed = _C.keep_hook(x)
        succeeding = [
            lambda: _C.unpack_hook(_C.keep_hook(x)),
            lambda: _C.punch_hole(-1, 0, 0),
            lambda: _C.close_file(os.dup(2)),
            lambda: _C.finalizer(int),
            lambda: (_C.lease_block_pool(), _C.block_pool_stats()),
            lambda: (_C.take_block_pool_peak(), _C.trim_block_pool(0)),
        ]
        failing = [
            lambda: _C.keep_hook(bad),
            lambda: _C.unpack_hook(bad),
            lambda: _C.punch_hole(-1, 0, bad),
            lambda: _C.close_file(bad),
            lambda: _C.finalizer(bad),
            lambda: _C.trim_block_pool(bad),
        ]
        watched = [x, bad, packed, int]
        assert_calls_leak_nothing(succeeding, CALLS, watched)
        assert_calls_leak_nothing(failing, FAILING_CALLS, watched, failing=True)
        assert storage_use_count(x) == 1
        assert not _C.block_pool_stats()[0]
    """
    run_code(code, timeout=None)
