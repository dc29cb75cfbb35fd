"""Plans one device's step from the steps before it.

This is pure arithmetic on byte counts. csrc/offload/budget_lane.h carries the plan out, and its
Note [Holding the limit] says why a poor plan costs time but not memory.
"""

from dataclasses import dataclass, replace

from torch_storage_ext.offload._arguments import UNBOUNDED_BYTES

# One number for the forward pass, one for the time between the passes, and one for backward.
ByPhase = tuple[int, int, int]

_SAME_SIZE = 1.02  # Steps whose sizes differ by less than this factor stand for each other.
_MAX_PRECEDENTS = 32


@dataclass(frozen=True)
class Step:
    """What was measured in one step.

    Attributes:
        lean: Whether it ran lean.
        base_bytes: In use when it began.
        saved_bytes: All its saves added up. This stands for its size.
        peak_bytes: The most that was in use, or a bound from above on that.
        certain_peak_bytes: A bound from below on the same.
        plain_peak_bytes: What the peak would have been, had nothing left memory.
        plain_level_bytes: The most that would then have been in use at a decision point.
        jump_bytes: The largest rise from one decision point to the next.
        cheap_bytes: What could be recomputed with no matrix product or convolution.
        hidden_bytes: What the link could carry during the forward pass.
        longest_chain_bytes: The most that had to be rebuilt at once.
    """

    lean: bool
    base_bytes: int
    saved_bytes: int
    peak_bytes: int
    certain_peak_bytes: int
    plain_peak_bytes: int
    plain_level_bytes: ByPhase
    jump_bytes: ByPhase
    cheap_bytes: int = 0
    hidden_bytes: int = 0
    longest_chain_bytes: int = 0


@dataclass(frozen=True)
class Precedent:
    """The latest step of one size and base, with what earlier ones of its kind showed.

    Attributes:
        lean_rise_bytes: How far above its base a lean step went. None if none has run.
        lean_chain_bytes: That step's longest chain.
        overshoot_bytes: By how much planned steps have gone over the limit, added up.
    """

    step: Step
    lean_rise_bytes: int | None
    lean_chain_bytes: int
    overshoot_bytes: int


@dataclass(frozen=True)
class Plan:
    """What a lane is to do for the rest of a step.

    Attributes:
        limit_bytes: What it keeps the memory in use under. 0 asks for the least.
        lean: All that may leave does so at once.
        fits: Nothing has to leave, so no op is recorded and no room is kept free.
        jump_bytes: The room to keep free at a decision point.
        offload_bytes: How much to offload early, before memory is short.
        record_weights: Whether matrix products and convolutions are to be ready for recomputation.
        chain_bytes: The most that may be rebuilt at once.
        prefetch_bytes: The most that may be prefetched at once.
    """

    limit_bytes: int
    lean: bool = False
    fits: bool = False
    jump_bytes: ByPhase = (0, 0, 0)
    offload_bytes: int = 0
    record_weights: bool = False
    chain_bytes: int = UNBOUNDED_BYTES
    prefetch_bytes: int = UNBOUNDED_BYTES


@dataclass(frozen=True)
class Device:
    """What a plan has to know of the device.

    Attributes:
        offloads: Whether activations may be offloaded from it.
        hides_copies: Whether copies are free while it computes. The CPU's are not.
        noise_bytes: How much memory it may use that no measurement shows.
    """

    offloads: bool
    hides_copies: bool
    noise_bytes: int = 0


History = tuple[Precedent, ...]


def plan(
    history: History, device: Device, *, limit_bytes: int, base_bytes: int, saved_bytes: int
) -> Plan:
    """Plans a step that began with `base_bytes` in use and is predicted to save `saved_bytes`."""
    precedent = _precedent_for(history, base_bytes, saved_bytes)
    room = max(limit_bytes - base_bytes, 0)
    margin = room // 100 + device.noise_bytes + (precedent.overshoot_bytes if precedent else 0)
    limit = max(limit_bytes - margin, 1) if limit_bytes else 0
    room = max(limit - base_bytes, 0)
    lean = Plan(
        limit,
        lean=True,
        record_weights=not device.offloads,
        # A chain is rebuilt all at once, so where offloading is allowed, chains are kept short.
        chain_bytes=room // 8 if device.offloads else UNBOUNDED_BYTES,
        prefetch_bytes=room // 5,
    )
    if precedent is None:
        return lean

    step = precedent.step
    # A smaller step saves less. Its temporaries may be smaller too, but that is not counted on.
    shift = base_bytes - step.base_bytes + saved_bytes - step.saved_bytes
    if step.plain_peak_bytes + shift <= limit:
        return Plan(limit, fits=True)
    spare = room - (precedent.lean_rise_bytes or 0)
    if spare <= 0:
        return replace(lean, jump_bytes=step.jump_bytes)

    fullest = max(map(sum, zip(step.plain_level_bytes, step.jump_bytes, strict=True)))
    excess = max(fullest, step.plain_peak_bytes) + shift - limit
    scale = min(saved_bytes / max(step.saved_bytes, 1), 1)
    cheap = int(step.cheap_bytes * scale)
    hidden = int(step.hidden_bytes * scale) if device.hides_copies else 0
    return Plan(
        limit,
        jump_bytes=step.jump_bytes,
        offload_bytes=excess if device.hides_copies else max(excess - cheap, 0),
        record_weights=excess > 0.9 * (cheap + hidden),
        chain_bytes=precedent.lean_chain_bytes + spare if device.offloads else UNBOUNDED_BYTES,
        prefetch_bytes=room // 4,
    )


def remember(history: History, step: Step, *, limit_bytes: int) -> History:
    """The history with `step` in the place of the last step of its kind."""
    same = [each for each in history if _is_same_kind(each.step, step)]
    earlier = same[-1] if same else Precedent(step, None, 0, 0)
    # A step that fits records no op, and so cannot tell what is cheap.
    step = replace(step, cheap_bytes=step.cheap_bytes or earlier.step.cheap_bytes)
    if step.lean:
        rise = step.certain_peak_bytes - step.base_bytes
        latest = Precedent(step, rise, step.longest_chain_bytes, earlier.overshoot_bytes)
    else:
        overshoot = earlier.overshoot_bytes + max(step.certain_peak_bytes - limit_bytes, 0)
        latest = replace(earlier, step=step, overshoot_bytes=overshoot)
    kept = [each for each in history if each not in same] + [latest]
    if len(kept) > _MAX_PRECEDENTS:
        largest = max(kept, key=lambda each: each.step.saved_bytes)
        kept.remove(next(each for each in kept if each is not largest))
    return tuple(kept)


def _precedent_for(history: History, base_bytes: int, saved_bytes: int) -> Precedent | None:
    """The smallest step that was at least as large. None if this one is larger than all."""
    larger = [each for each in history if each.step.saved_bytes * _SAME_SIZE >= saved_bytes]
    if not larger:
        return None
    smallest = min(each.step.saved_bytes for each in larger)
    alike = [each for each in larger if each.step.saved_bytes <= smallest * _SAME_SIZE]
    # The base tells the first step of an accumulation, which allocates the gradients, from the
    # others. A new base, as when the optimizer's state has appeared, could be either.
    same_base = [each for each in alike if _is_same_base(each.step, base_bytes)]
    return max(same_base or alike, key=lambda each: _plain_rise(each.step))


def _plain_rise(step: Step) -> int:
    return step.plain_peak_bytes - step.base_bytes


def _is_same_base(step: Step, base_bytes: int) -> bool:
    return abs(step.base_bytes - base_bytes) <= _plain_rise(step) // 100


def _is_same_kind(a: Step, b: Step) -> bool:
    smaller, larger = sorted((a.saved_bytes, b.saved_bytes))
    return larger <= smaller * _SAME_SIZE and _is_same_base(a, b.base_bytes)
