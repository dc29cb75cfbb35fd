"""Repeats calls while watching reference counts, Python's allocator and the C heap (glibc)."""

import ctypes
import gc
import os
import sys

# One leaked object or reference for each call shows many times over in the suite's numbers. `make
# leaks` makes a million calls of each kind. A C++ exception costs a hundred times a call.
CALLS = int(os.environ.get("LEAK_CALLS", "100000"))
FAILING_CALLS = int(os.environ.get("LEAK_CALLS", "20000"))


class MallocStatistics(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = MallocStatistics


def count_errors(call, times):
    errors = 0
    for _ in range(times):
        try:
            call()
        except (TypeError, ValueError, RuntimeError):
            errors += 1
    return errors


def assert_calls_leak_nothing(calls, times, watched, failing=False):
    def measure():
        gc.collect()  # It also empties Python's free lists, whose blocks count as allocated.
        sys._clear_type_cache()  # That holds on to the names of attributes that were looked up.
        heap = mallinfo().counts
        references = [sys.getrefcount(value) for value in watched]
        return references, sys.getallocatedblocks(), heap[4] + heap[7]  # Mapped, and in use.

    gc.freeze()  # Later collections need not look at all of torch.
    for call in calls:
        where = f"the call on line {call.__code__.co_firstlineno}"
        count_errors(call, min(times // 2, 1000))
        references, blocks, heap_bytes = measure()
        assert count_errors(call, times) == (times if failing else 0), where
        after = measure()
        # The bounds are below what one leaked object or allocation in each call would add.
        assert after[0] == references, where
        assert after[1] - blocks < min(times // 5, 1000), where
        assert after[2] - heap_bytes < min(16 * times, 100_000), where
