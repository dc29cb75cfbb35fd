"""Gives each mode a process of its own, and has the processes take turns.

Modes cannot share a process, as each would inherit the last one's heap. They take turns so that a
change in the machine's speed reaches them all alike.
"""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from comparison.modes import BASELINES, PLAIN, Mode
from comparison.results import Series, Step
from comparison.trainer import Trainer, Workload

# A budget's first step is cautious, and the block pool needs two more steps to settle.
WARM_UP_STEPS = 3

_trainer: Trainer


def _start(*arguments: object) -> None:
    global _trainer
    _trainer = Trainer(*arguments)  # type: ignore[arg-type]


def _take_turn(steps: int) -> list[Step]:
    return _trainer.take_turn(steps)


class ModeProcess(ProcessPoolExecutor):
    """A `Trainer` in a new process. `make_workload` must be picklable."""

    def __init__(
        self,
        make_workload: Callable[[], Workload],
        mode: Mode,
        threads: int | None = None,
        allowed_bytes: int | None = None,
    ) -> None:
        # The imports take longer than a step, so a fork server does them once. It runs no op, so
        # every mode still starts with a fresh heap.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "comparison.language"])
        super().__init__(1, context)
        self.submit(_start, make_workload, mode, threads, allowed_bytes).result()

    def take_turn(self, steps: int) -> list[Step]:
        return self.submit(_take_turn, steps).result()


def compare(
    make_workload: Callable[[], Workload],
    modes: Iterable[Mode],
    *,
    rounds: int,
    timed_steps: int = 1,
    threads: int | None = None,
) -> list[Series]:
    """Measures the baselines and `modes`. In a round, every mode takes `timed_steps` in its turn.

    A mode's first turn begins with the warm-up steps. Each later turn begins with one untimed step,
    so that the timed ones run as they would in the middle of training: the block pool has its pages
    back, and the previous step's clean-up is still to be paid for.

    Plain training goes first, because the budgets' limits are shares of its first turn's peak.
    """
    chosen = list({mode.name: mode for mode in [*BASELINES, *modes]}.values())
    turns = [(number, mode) for number in range(rounds) for mode in chosen]
    results: dict[str, Series] = {}
    processes: dict[str, ModeProcess] = {}
    with contextlib.ExitStack() as stack:
        for number, mode in tqdm(turns, desc="comparing", unit="turn", disable=None, leave=False):
            if number == 0:
                allowed_bytes = None
                if mode.share is not None:
                    allowed_bytes = int(mode.share * results[PLAIN.name].peak_bytes)
                process = ModeProcess(make_workload, mode, threads, allowed_bytes)
                processes[mode.name] = stack.enter_context(process)
                results[mode.name] = Series(mode, allowed_bytes)
            untimed = WARM_UP_STEPS if number == 0 else 1
            steps = processes[mode.name].take_turn(untimed + timed_steps)
            results[mode.name].untimed.extend(steps[:untimed])
            results[mode.name].timed.extend(steps[untimed:])
    return list(results.values())
