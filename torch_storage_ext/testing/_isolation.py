"""Runs a generator in a child process, where it can crash or hang without harm.

The child is forked where possible, because only a forked process inherits the user's lambdas, local
classes and registered ops. Threads do not survive a fork, so the child computes on one thread. An
accelerator does not survive a fork either, so a child that needs one starts a fresh interpreter.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch

from torch_storage_ext.testing import _pickling

_Message = TypeVar("_Message")


class ChildLost(RuntimeError):
    """The child died, or fell silent for too long."""


def _serve(produce: Callable[[], Iterable[Any]], pipe: Any) -> NoReturn:
    import resource

    status = 1
    try:
        # A crash is an expected result: it needs no core file and no dump of the caller's stack.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        os.dup2(2, 1)  # The caller's stdout may be a JSON report.
        sys.stdout = sys.stderr
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        try:
            with torch.inference_mode(False):
                for message in produce():
                    pipe.send(("message", message))
            pipe.send(("end", None))
        except Exception as error:
            pipe.send(("error", (error, traceback.format_exc())))
        status = 0
    finally:
        os._exit(status)  # The child must not unwind the caller's stack or run its exit handlers.


def _become_fresh_interpreter(pipe: Connection) -> NoReturn:
    try:
        os.set_inheritable(pipe.fileno(), True)
        os.dup2(2, 1)
        code = f"from {__name__} import serve_request; serve_request({pipe.fileno()})"
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        os.execve(sys.executable, [sys.executable, "-c", code], environment)
    finally:
        os._exit(1)


def serve_request(descriptor: int) -> NoReturn:
    """The main function of a fresh interpreter. Its parent sends it the generator to run."""
    pipe = Connection(descriptor)
    _serve(lambda: pipe.recv()(), pipe)


def hide_accelerators() -> None:
    """Makes this forked process look like a machine with a CPU alone.

    Once its parent has so much as counted the GPUs, a forked child cannot initialize CUDA. Yet
    both the OpInfo database and torch.compile query every accelerator that says it is available.
    """
    for module in (torch.accelerator, torch.cuda, torch.mps, torch.mtia, torch.xpu):
        vars(module).update(is_available=lambda: False, device_count=lambda: 0)
    # The original is cached, and newer versions of Dynamo read its `__wrapped__` on import.
    vars(torch.backends.mps).update(is_available=functools.cache(lambda: False))


def _cause_of_death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


def in_child(
    produce: Callable[[], Iterable[_Message]],
    *,
    timeout_s: float | None,
    leader: bool = False,
    fresh: bool = False,
) -> Generator[_Message, None, None]:
    """Yields what `produce()` yields in a child, and raises what it raises.

    Args:
        timeout_s: The longest wait for one message.
        leader: Whether the child leads a process group, so that its children are killed with it.
        fresh: Whether the child is a fresh interpreter, to which `produce` is sent as a pickle.
            Its first message may take any time.
    """
    if not hasattr(os, "fork"):
        raise RuntimeError(f"check_subclass needs os.fork, which {sys.platform} does not have")
    request = _pickling.dumps(produce) if fresh else None
    receiver, sender = Pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        # Python warns of forking a process with threads, which the child is prepared for.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        receiver.close()
        if leader:
            os.setsid()
        if fresh:
            _become_fresh_interpreter(sender)
        _serve(produce, sender)
    sender.close()
    try:
        if request is not None:
            receiver.send_bytes(request)
            receiver.poll(None)
        while receiver.poll(timeout_s):
            tag, content = receiver.recv()
            if tag == "end":
                return
            if tag == "error":
                error, trace = content
                raise error from RuntimeError(f"in the child process:\n{trace}")
            yield content
        hung = True
    except (EOFError, ConnectionError):
        hung = False
    finally:
        receiver.close()
        if leader:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        os.kill(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
    raise ChildLost(f"no answer in {timeout_s:g} s" if hung else _cause_of_death(status))
