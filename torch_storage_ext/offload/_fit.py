"""Works out from one step how many times its tokens would fit the limit."""

import math

from torch_storage_ext.offload._facts import DeviceStep

# A budget needs some room above the least peak, and that is itself an estimate.
MARGIN = 1.12
# What the CPU's gauge cannot put down to tensors also moves by this much.
_CPU_SLACK_BYTES = 16 << 20


def larger_batch(step: DeviceStep) -> float | None:
    """None if that cannot be said.

    The state and the parameters' gradients do not grow with the batch, and a loss's chunks grow
    only so far. All else is taken to, so this errs low where copies of weights matter.
    """
    terms = step.terms
    if not terms or not terms.limit_bytes or step.least_peak_bytes is None or step.misses_its_limit:
        return None
    if terms.may_offload and step.state_tensor_bytes is not None:
        factor = _with_offloading(step, terms.limit_bytes, step.state_tensor_bytes)
    else:
        factor = (terms.limit_bytes - step.resting_bytes) / max(MARGIN * step.rise_bytes, 1)
    return max(math.floor(10 * factor) / 10, 1) if factor < math.inf else None


def is_too_small_to_measure(step: DeviceStep) -> bool:
    """The CPU's small tensors are lost among Python's objects."""
    return step.device.type == "cpu" and step.small_bytes > sum(step.bytes_by_fate) / 4


def _with_offloading(step: DeviceStep, limit_bytes: int, state_bytes: int) -> float:
    # One managed weight is in use while the next arrives.
    spare_bytes = (
        limit_bytes - step.other_bytes - min(2 * step.largest_weight_bytes, step.managed_bytes)
    )
    spare_bytes -= _CPU_SLACK_BYTES * (step.device.type == "cpu")
    least = math.inf
    for at in step.timeline:
        room_bytes = (spare_bytes - state_bytes - at.gradient_bytes) / MARGIN
        growing_bytes = at.needed_bytes - state_bytes - at.gradient_bytes
        chunk_bytes = min(at.chunk_bytes, growing_bytes)
        factor = room_bytes / growing_bytes if growing_bytes > 0 else math.inf
        if chunk_bytes > 0 and factor > step.chunk_growth:
            room_bytes -= chunk_bytes * step.chunk_growth
            factor = room_bytes / max(growing_bytes - chunk_bytes, 1)
        least = min(least, factor)
    return least
