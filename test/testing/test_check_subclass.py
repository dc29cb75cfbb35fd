import fcntl
import math
import os
import pty
import signal
import struct
import sys
import termios
import threading

import pytest
import torch
from expecttest import assert_expected_inline

from support import run_code, run_python
from testing import shipped_subclasses
from testing.planted import Boxed, Faulty, Rounded, aten
from torch_storage_ext import WrapperTensor
from torch_storage_ext._torch import opinfo
from torch_storage_ext.testing import check_subclass

PLANTED = {
    "t": ("functional", "alias", "a view has a storage of its own"),
    "permute": ("functional", "alias", "a view is a copy"),
    "alias_copy": ("functional", "alias", "a copy is a view"),
    "unsqueeze": ("method", "alias", "a view is a copy"),
    "contiguous": ("functional", "identity", "a new object is returned"),
    "cos": ("functional", "metadata", "a result has the wrong dtype"),
    "tan": ("inplace", "version", "a version is bumped too often"),
    "neg": ("inplace", "version", "a write bumps no version"),
    "sin": ("functional", "value", "wrong values"),
    "exp": ("functional", "crash", "killed by SIGSEGV"),
    "sqrt": ("functional", "crash", "exited with status 3"),
    "log": ("functional", "crash", "no answer in 3 s"),
}


def faults(report, op=None):
    """The findings outside `out_empty`, where torch's `return_and_correct_aliasing` is at fault."""
    return {
        (f.op, f.variant, f.kind, f.cause)
        for f in report.findings
        if f.variant != "out_empty" and op in (None, f.op)
    }


@pytest.fixture(scope="module")
def planted():
    return check_subclass(Faulty, ops=[*PLANTED, "floor", "tanh", "kron"], timeout_s=3)


@pytest.mark.parametrize("op", PLANTED)
def test_planted_fault_is_found_and_nothing_beside_it(planted, op):
    assert {
        fault for fault in faults(planted, op) if fault[1] != "method" or op == "unsqueeze"
    } == {(op, *PLANTED[op])}


def test_later_variants_of_a_crashing_op_still_run(planted):
    assert ("exp", "out_empty", "metadata") in {(f.op, f.variant, f.kind) for f in planted.findings}


def test_crash_of_torch_itself_is_not_held_against_the_class(monkeypatch):
    (sin,) = [info for info in opinfo.database() if info.name == "sin"]
    monkeypatch.setattr(sin, "inplace_variant", lambda tensor: os._exit(5))
    report = check_subclass(Boxed, ops=["sin"])
    assert not faults(report)
    assert "Skipped sin inplace, where plain tensors failed: exited with status 5" in str(report)


def test_declined_op_is_unsupported_and_no_finding(planted):
    assert planted.unsupported == ["floor"]
    assert planted.declined["floor", "functional"] == "NotImplementedError: no floor"
    assert not faults(planted, "floor")


def test_sound_ops_of_a_faulty_class_have_no_finding(planted):
    assert not faults(planted, "tanh") | faults(planted, "kron")


def test_plain_tensors_have_no_finding_in_the_whole_database():
    report = check_subclass(lambda tensor: tensor)
    assert report.checked > 4500
    assert (report.findings, report.before_dispatch, report.unsupported) == ([], [], [])


def test_report_prints_its_findings_grouped_by_cause():
    report = check_subclass(Faulty, ops=["t", "tanh", "tan"], samples_per_op=1)
    assert_expected_inline(
        str(report),
        """\
alias: a view has a storage of its own (2 findings)
  functional: t
  method: t
  for example t(float32[1, 2]): result does not alias args[0]

metadata: an argument has the wrong shape (2 findings)
  out_empty: tan, tanh
  for example tan(float32[20, 20], out=float32[0]): out has shape (0,), not (20, 20)

version: a version is bumped too often (1 finding)
  inplace: tan
  for example tan_(float32[20, 20]): args[0]'s version rose by 2, not 1

13 calls compared, 5 differing: 5 findings, 0 unsupported ops""",
    )


def test_what_torch_does_before_dispatch_is_listed_apart():
    # For any subclass, torch's composite resizes `out` with an op of its own.
    report = check_subclass(Boxed, ops=["special.ndtr", "split_with_sizes_copy"])
    assert ("special.ndtr", "version") in {(f.op, f.kind) for f in report.before_dispatch}
    # A list of outputs, though, is for the class to bump.
    assert faults(report) == {
        ("split_with_sizes_copy", "out", "version", "a write bumps no version")
    }


def test_random_and_uninitialized_values_are_no_finding():
    class Restless(Boxed):
        @classmethod
        def compute(cls, func, args, kwargs):
            torch.rand(1)
            result = super().compute(func, args, kwargs)
            if func in (aten.empty_like.default, aten.new_empty.default):
                result.inner.fill_(123)
            return result

    ops = ["nn.functional.dropout", "bernoulli", "uniform", "randn_like", "empty_like", "new_empty"]
    report = check_subclass(Restless, ops=ops)
    assert report.checked > 20
    assert not faults(report)


def test_result_that_is_never_written_holds_junk_and_not_an_earlier_result():
    class Idle(Boxed):
        @classmethod
        def compute(cls, func, args, kwargs):
            if func is aten.sin.default:
                return cls(torch.empty_like(args[0].inner))
            return super().compute(func, args, kwargs)

    report = check_subclass(Idle, ops=["sin"])
    (finding,) = [f for f in report.findings if f.kind == "value"]
    assert "result holds [nan, nan, nan] from element 0" in finding.detail


def test_out_that_torch_never_writes_is_no_finding_in_any_sample():
    report = check_subclass(Boxed, ops=["linalg.matrix_rank"], samples_per_op=1000)
    assert report.checked > 200
    assert "value" not in {finding.kind for finding in report.findings}, str(report)
    assert ("out_empty", "value") in {(f.variant, f.kind) for f in report.before_dispatch}


def test_wrap_may_drop_strides_and_offsets():
    report = check_subclass(
        lambda t: Boxed(t.clone(memory_format=torch.contiguous_format)),
        ops=["contiguous", "as_strided.partial_views", "reshape", "add"],
        dtype=torch.float64,
    )
    assert report.checked > 20
    assert not faults(report)


def test_subclass_with_data_of_its_own_needs_no_unwrap():
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            func = torch.cos if func is torch.sin else func
            return super().__torch_function__(func, types, args, kwargs)

    report = check_subclass(lambda t: t.as_subclass(Tagged), ops=["sin", "add", "t", "split"])
    assert {(f.op, f.kind) for f in report.findings} == {("sin", "value")}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "dtensor",
            {
                ("split", "functional", "alias"),
                ("unbind", "functional", "alias"),
                ("squeeze", "inplace", "metadata"),
            },
        ),
        ("masked", {("view", "functional", "alias"), ("transpose", "functional", "alias")}),
        ("two_tensor", {("add", "out_empty", "metadata")}),
        ("float8", {("t", "method", "alias")}),
        ("nf4", {("t", "functional", "alias")}),
    ],
)
def test_known_faults_of_shipped_subclasses_are_found(name, expected):
    if not torch.__version__.startswith("2.13."):
        pytest.skip("these are the faults of torch 2.13")
    report = check_subclass(getattr(shipped_subclasses, name), ops=[op for op, _, _ in expected])
    assert expected <= {(f.op, f.variant, f.kind) for f in report.findings}
    # NF4Tensor's `t` transposes neither the shape nor the values, which shows in a square matrix.
    grave = ("crash",) if name == "nf4" else ("value", "crash")
    assert not [f for f in report.findings if f.kind in grave]


@pytest.mark.parametrize(
    ("wrap", "op", "reason"),
    [
        (Faulty, "_segment_reduce", "no CPU sample"),
        (lambda t: 1 / 0, "add", "`wrap` took no tensor.*ZeroDivisionError"),
        (Rounded, "t", "declined every call.*NotImplementedError"),
    ],
)
def test_run_that_compared_nothing_is_an_error(wrap, op, reason):
    dtype = torch.int8 if wrap is Faulty else torch.float32
    with pytest.raises(RuntimeError, match=f"compared nothing: .*{reason}"):
        check_subclass(wrap, ops=[op], dtype=dtype)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"wrap": "Boxed"}, TypeError, "wrap must be a function"),
        ({"unwrap": "inner"}, TypeError, "unwrap must be a function"),
        ({"ops": "add"}, TypeError, "a list of OpInfo names"),
        ({"ops": [torch.add]}, TypeError, "a list of OpInfo names"),
        ({"ops": []}, ValueError, "ops is empty"),
        (
            {"ops": ["relu"]},
            ValueError,
            "no OpInfo named 'relu'. Did you mean 'nn.functional.relu'",
        ),
        ({"dtype": "float32"}, TypeError, "torch.dtype"),
        ({"samples_per_op": 0}, ValueError, "positive"),
        ({"samples_per_op": 2.5}, TypeError, "samples_per_op must be an integer, not 2.5"),
        ({"timeout_s": 0}, ValueError, "positive"),
        ({"timeout_s": None}, TypeError, "timeout_s must be a number of seconds, or math.inf"),
        ({"checks": "gradient"}, TypeError, "a list of names"),
        ({"checks": ["grad"]}, ValueError, "unknown check 'grad': expected one of gradient"),
        ({"device": "gpu"}, ValueError, "unknown device 'gpu'"),
        ({"device": "meta"}, ValueError, "no values"),
        ({"tolerance": -1}, ValueError, "tolerance must be a fraction"),
    ],
)
def test_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        check_subclass(**{"wrap": Boxed, **arguments})


@pytest.mark.parametrize("timeout_s", [math.inf, 1e9])
def test_timeout_may_be_longer_than_the_system_can_wait(timeout_s):
    report = check_subclass(Faulty, ops=["sqrt"], samples_per_op=1, timeout_s=timeout_s)
    crash = next(f for f in report.findings if f.kind == "crash")
    assert crash.cause == "exited with status 3"
    assert "timeout_s=86400" in crash.repro


def test_unwrap_that_returns_no_tensor_is_named():
    report = check_subclass(Boxed, unwrap=lambda boxed: boxed.inner.numpy(), ops=["t"])
    assert "unwrap returned ndarray, not a tensor" in report.findings[0].detail


def test_progress_bar_is_drawn_on_a_terminal_only(monkeypatch, capfd):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    check_subclass(Boxed, ops=["sin", "cos"])
    assert capfd.readouterr() == ("", "")

    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        check_subclass(Boxed, ops=["sin", "cos"])
        assert b"0/2" in os.read(screen, 4096)
    os.close(screen)


@pytest.fixture
def interrupted():
    """Set by the first SIGINT, which raises even in a background job, where shells ignore it."""
    event = threading.Event()

    def raise_once(*_):
        if not event.is_set():
            event.set()
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, raise_once)
    yield event
    signal.signal(signal.SIGINT, before)


def test_interrupt_ends_a_hung_worker(interrupted):
    heard, said = os.pipe()
    main_thread = threading.get_ident()

    def hang(tensor):
        os.write(said, b"!")
        threading.Event().wait()

    def interrupt():
        os.read(heard, 1)
        # Repeated, since Python sleeps through a signal that comes just before a blocking call.
        while not interrupted.wait(0.1):
            signal.pthread_kill(main_thread, signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        check_subclass(hang, ops=["sin"], timeout_s=600)
    thread.join()
    os.close(said)
    assert os.read(heard, 1) == b""  # Once no process has the other end.
    os.close(heard)


def test_parent_with_threads_and_a_process_group_is_served_and_left_alone(tmp_path):
    script = tmp_path / "repro.py"
    run_code(
        f"""
        import pathlib, sys, torch, torch.distributed as dist
        from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
        from torch_storage_ext.testing import check_subclass

        torch.set_num_threads(2)
        torch.ones(2**20).sin_()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))
        dist.all_reduce(torch.ones(1))

        def wrap(tensor):
            torch.ones(2**20).sin_()  # Large enough for OpenMP.
            dist.all_reduce(torch.ones(1))
            return distribute_tensor(tensor, mesh, [Replicate()])

        state = torch.get_rng_state()
        report = check_subclass(wrap, unwrap=lambda d: d.full_tensor() + 100, ops=["mul"])
        assert "crash" not in [f.kind for f in report.findings], str(report)
        finding = next(f for f in report.findings if f.kind == "value")
        pathlib.Path({str(script)!r}).write_text(finding.repro)

        assert "torch.testing._internal.common_utils" not in sys.modules
        assert torch.equal(state, torch.get_rng_state()) and torch.get_num_threads() == 2
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        """
    )
    assert "AssertionError: value: mul(" in run_repro(script.read_text(), tmp_path).stderr


def run_repro(repro, folder):
    script = folder / "repro.py"
    script.write_text(repro)
    return run_python(script, cwd=folder, env={"PYTHONPATH": ""}, check=False)


def test_repro_of_a_crash_crashes_with_a_traceback(planted, tmp_path):
    finding = next(f for f in planted.findings if f.op == "exp" and f.kind == "crash")
    assert "from testing.planted import Faulty as wrap" in finding.repro
    process = run_repro(finding.repro, tmp_path)
    assert process.returncode == -signal.SIGSEGV
    assert "in __torch_dispatch__" in process.stderr


def test_repro_carries_a_lambda_a_local_class_and_a_test_files_globals(tmp_path):
    fixed = tmp_path / "fixed"
    overload = aten.sin.default
    lock, unpicklable = threading.Lock(), (number for number in range(3))

    class Local(WrapperTensor):
        cache = torch.utils.weak.WeakTensorKeyDictionary()

    @Local.implements(aten.sin.default, aten.tan.default)
    def _(func, tensor):
        if func is not overload:
            next(unpicklable)
        with lock:
            wrong = "cos" in PLANTED and not fixed.exists()
        return Local(tensor.inner.cos()) if wrong else NotImplemented

    Local(torch.ones(1)).sin().add_(1).t()  # A class in use has filled its caches.

    report = check_subclass(lambda t: Local(t), unwrap=lambda w: w.inner, ops=["sin"])
    finding = next(f for f in report.findings if f.kind == "value")
    process = run_repro(finding.repro, tmp_path)
    assert process.stderr.splitlines()[-1] == f"AssertionError: value: {finding.detail}"
    fixed.touch()
    assert run_repro(finding.repro, tmp_path).returncode == 0
