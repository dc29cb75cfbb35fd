"""Trains under a memory cap that the kernel enforces (RLIMIT_DATA; Linux).

    python benchmarks/memory_cap.py [--length TOKENS] [--cap-mib MIB]

The cap is on top of the loaded model. Gradients are compared with an uncapped plain step's.
"""

import argparse
import functools
import resource
from concurrent.futures.process import BrokenProcessPool

import psutil

from comparison.arguments import positive
from comparison.modes import BASELINES, MODES, PLAIN, budget_mode
from comparison.results import MIB
from comparison.turns import ModeProcess
from workloads import chunked_loss, smollm2

# The cap counts address space, while a budget counts resident memory. Threads' stacks and the
# allocators' gaps take address space without being resident, so the budget gets only a share.
BUDGET_SHARE_OF_CAP = 0.75


def cap_memory(nbytes):
    limit = psutil.Process().memory_info().data + nbytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def outcome(workload, mode, cap_bytes, uncapped, allowed_bytes=None):
    with ModeProcess(workload, mode, allowed_bytes=allowed_bytes) as process:
        process.submit(cap_memory, cap_bytes).result()
        try:
            # A budget's first step is cautious. Only the second fills its limit.
            steps = process.take_turn(1 if allowed_bytes is None else 2)
        except (RuntimeError, MemoryError, BrokenProcessPool) as error:
            return f"died: {str(error).rpartition('DefaultCPUAllocator: ')[2].split('.')[0]}"
    same = all(step.gradient_digest == uncapped.gradient_digest for step in steps)
    return (
        f"peak {max(step.peak_bytes for step in steps) / MIB:.0f} MiB, {steps[-1].seconds:.1f} s, "
        f"gradients {'identical' if same else 'DIFFERENT'}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=positive, default=2048, help="tokens in the sequence")
    parser.add_argument("--cap-mib", type=positive, default=512)
    options = parser.parse_args()
    workload = functools.partial(smollm2, length=options.length, loss=chunked_loss)
    with ModeProcess(workload, PLAIN) as process:
        (uncapped,) = process.take_turn(1)
    print(f"plain, no cap: peak {uncapped.peak_bytes / MIB:.0f} MiB, {uncapped.seconds:.1f} s")
    print(f"With a cap of {options.cap_mib} MiB:", flush=True)
    cap_bytes = options.cap_mib * MIB
    for mode in [*BASELINES, MODES["offloading"]]:
        print(f"{mode.name}: {outcome(workload, mode, cap_bytes, uncapped)}", flush=True)
    allowed_bytes = int(BUDGET_SHARE_OF_CAP * cap_bytes)
    mode = budget_mode(allowed_bytes / uncapped.peak_bytes)
    result = outcome(workload, mode, cap_bytes, uncapped, allowed_bytes)
    print(f"budget of {allowed_bytes / MIB:.0f} MiB: {result}")


if __name__ == "__main__":
    main()
