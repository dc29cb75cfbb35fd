"""The one background thread that does the process's disk transfers."""

import atexit
import os
import threading
from collections.abc import Iterator
from queue import SimpleQueue

from torch_storage_ext import _C
from torch_storage_ext._torch.dynamo import outside_dynamo


class _Task:
    """The part of a job that the thread holds. Its generator owns the memory being transferred."""

    def __init__(self, steps: Iterator[None]) -> None:
        self.steps: Iterator[None] | None = steps
        self.error: Exception | None = None
        self.done = False
        self.pid = os.getpid()
        # Bare locks, as an interrupt can leave a Condition or an Event held.
        self.stepping = threading.RLock()
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        try:
            while self._step():
                pass
        except Exception as error:
            self.error = error.with_traceback(None)  # Its frames would hold the memory.
        finally:
            self.steps = None
            self.done = True
            self.unfinished.release()

    def _step(self) -> bool:
        with _worker.stepping, self.stepping:
            return next(self.steps or iter(()), False) is None

    @outside_dynamo
    def cancel(self) -> None:
        self.steps = None
        if not self.done and self.pid == os.getpid():
            with self.stepping:  # A step that is under way holds the memory until it ends.
                pass


class Job:
    """Runs a generator in the background. Dropping the job stops it at its next `yield`."""

    def __init__(self, steps: Iterator[None]) -> None:
        self._task = _Task(steps)
        self._cancel_when_dropped = _C.finalizer(self._task.cancel)
        _worker.submit(self._task)

    def is_done(self) -> bool:
        return self._task.done

    @outside_dynamo
    def has_succeeded(self) -> bool:
        return self._task.done and self._task.error is None

    def wait(self) -> Exception | None:
        """Returns the exception that ended the job, if one did."""
        if not self._task.done and self._task.pid != os.getpid():
            return RuntimeError("the transfer belongs to the process that this one was forked from")
        while not self._task.done:
            self._task.unfinished.acquire(timeout=1)
        return self._task.error


class _Worker:
    def __init__(self) -> None:
        # Held during each step. A fork waits for it, as open(2) forbids forking during direct I/O.
        self.stepping = threading.RLock()
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.RLock()
        self._stopped = False

    def submit(self, task: _Task) -> None:
        if self._stopped:
            task.run()
            return
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(
                    target=self._serve, name="torch_storage_ext-io", daemon=True
                )
                thread.start()
                self._thread = thread
        self._tasks.put(task)

    def stop(self) -> None:
        """Ends the thread before the interpreter does: killed inside torch, it would abort."""
        self._stopped = True
        if self._thread is not None:
            self._tasks.put(None)
            self._thread.join()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task.run()


def _start_afresh() -> None:
    global _worker
    _worker = _Worker()


_worker = _Worker()
atexit.register(lambda: _worker.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _worker.stepping.acquire(),
        after_in_parent=lambda: _worker.stepping.release(),
        after_in_child=_start_afresh,
    )
