"""What `ActivationOffloader` and `MemoryBudget` have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.autograd.graph import saved_tensors_hooks

from torch_storage_ext import _C
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload._arguments import flag
from torch_storage_ext.offload._disk.spill_file import sweep_files
from torch_storage_ext.offload._facts import DeviceStep
from torch_storage_ext.offload._report import StepReport
from torch_storage_ext.offload._setup import EngineSetup

_RUNNING_STATE = ("stats", "_engine", "_limit", "_weights", "pack_hook", "unpack_hook")


class NativeBlock(saved_tensors_hooks):
    """Saved-tensor hooks whose `with` block Ctrl-C cannot leave open.

    See Note [Blocks open and close in C++] in csrc/python/block_bindings.cpp.

    Attributes:
        _engine: Is told of the block.
        _on_open_or_close: Is called after each, and again if it is interrupted.
    """

    _engine: _C.Engine | None = None
    _on_open_or_close: Callable[..., None] | None = None

    __enter__ = _C.enter_block  # type: ignore[assignment]
    __exit__ = _C.exit_block


class EngineHooks(NativeBlock):
    """Saved-tensor hooks that are served by a native engine of their own.

    A copy or a pickle has the same settings, a new engine and new stats.
    """

    _engine: _C.Engine

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._start()

    def _make_setup(self, **arguments: Any) -> EngineSetup:
        """Checks the constructor's arguments."""
        raise NotImplementedError

    def _more_facts(self, facts: dict[str, Any]) -> dict[str, Any]:
        """The fields of a `DeviceStep` that the engine does not know."""
        return {}

    def _start(self) -> None:
        setup = self._make_setup(**self._arguments)
        self.stats = setup.stats
        self._engine = _C.Engine(setup)
        saved_tensors_hooks.__init__(self, self._engine.pack_hook(), _C.unpack_hook)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _RUNNING_STATE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _last_figures(self) -> StepReport | None:
        """The last report, for its attributes alone. It leaves out what takes long to find."""
        steps = list(map(DeviceStep.from_engine, self._engine.steps(False)))
        return StepReport(steps) if steps else None

    def paused(self) -> AbstractContextManager[None]:
        """A block, on this thread, whose saved tensors stay where they are.

        Use it where backward will need the tensors at once, as in the output head and the loss.
        """
        return _C.Pause(self._engine)

    @outside_dynamo
    def synchronize(self) -> None:
        """Returns when all that is to leave has left. Never needed for correctness."""
        self._engine.synchronize()
        sweep_files()

    @outside_dynamo
    def report(self, *, fullest: bool = False) -> StepReport:
        """Explains the last finished step: its peak, what left memory, and what to try next.

        Args:
            fullest: Whether to explain the step with the highest peak so far instead.

        Raises:
            RuntimeError: If no step has finished yet.
        """
        steps = [
            DeviceStep.from_engine({**facts, **self._more_facts(facts)})
            for facts in self._engine.steps(flag("fullest", fullest))
        ]
        if not steps:
            raise RuntimeError(
                f"no step has finished yet, so this {type(self).__name__} has nothing to report. "
                "A step is a forward pass inside its `with` block that saves activations on a "
                "device that it serves, and then a backward pass."
            )
        return StepReport(steps)
