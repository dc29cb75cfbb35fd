"""Says what to try next when something other than saved activations sets a step's peak."""

from collections import Counter

from torch_storage_ext.offload._arguments import format_bytes
from torch_storage_ext.offload._facts import (
    BACKWARD,
    BETWEEN,
    FORWARD,
    KEPT,
    DeviceStep,
    SavedStorage,
    is_compiled,
    op_name,
)
from torch_storage_ext.offload.stats import Reason

_MAX_NOTES = 2
# A cause is named only if it explains this share of what the step added to the memory in use.
_NOTABLE_SHARE = 0.15
_LOSS_OPS = {"log_softmax", "logsumexp"}
# The output head saves its input, and perhaps a cast of it, just before the loss saves the logits.
_SAVES_IN_HEAD = 3


def advise(step: DeviceStep) -> list[str]:
    """Returns the most useful notes, if there are any.

    Each check returns a note or None. The general checks run only if no specific cause is found.
    """
    causes = (_failed_writes, _wholly_compiled, _logits, _held_elsewhere, _small_storages)
    for checks in (causes, (_everything_stayed,), (_outside_the_forward_pass,)):
        if notes := [note for check in checks if (note := check(step))]:
            return notes[:_MAX_NOTES]
    return []


def _is_notable(step: DeviceStep, nbytes: float) -> bool:
    return nbytes > _NOTABLE_SHARE * step.rise_bytes > 0


def _failed_writes(step: DeviceStep) -> str | None:
    if not step.failed_write_bytes:
        return None
    return (
        f"{format_bytes(step.failed_write_bytes)} could not be written to the disk, and stayed in "
        "memory. Make room there, or pass another `directory`."
    )


def _wholly_compiled(step: DeviceStep) -> str | None:
    regions = Counter[int]()
    for saved in step.storages:
        if is_compiled(saved.reader):
            regions[saved.reader_number] += saved.nbytes
    largest = max(regions.values(), default=0)
    if largest <= sum(step.bytes_by_fate) / 2 or not _is_notable(step, largest):
        return None
    return (
        f"The model is compiled as a whole: one graph saves {format_bytes(largest)}, and needs all "
        "of it in memory at once. Compile each layer by itself instead, with `layer.compile()`."
    )


def _saved_logits(step: DeviceStep) -> list[SavedStorage]:
    """The storages that hold logits. A loss may save them whole, or one sequence at a time."""
    found = [
        saved
        for saved in step.storages
        if _LOSS_OPS & {op_name(saved.maker), op_name(saved.reader)}
    ]
    largest = max((saved.nbytes for saved in found), default=0)
    return [saved for saved in found if saved.nbytes > largest / 4]


def _logits(step: DeviceStep) -> str | None:
    logits = _saved_logits(step)
    nbytes = sum(saved.nbytes for saved in logits)
    if not _is_notable(step, nbytes) or step.peak.number < logits[0].number - _SAVES_IN_HEAD:
        return None
    return (
        f"The logits set the peak: they take {format_bytes(nbytes)}, and the loss needs several "
        "tensors of that size at once. Compute the loss in chunks, as docs/report.md shows."
    )


def _held_elsewhere(step: DeviceStep) -> str | None:
    """Finds memory that grows with each layer, and that something besides autograd holds."""
    logits = _saved_logits(step)
    head = logits[0].number - _SAVES_IN_HEAD if logits else step.count
    held = [at.held_bytes for at in step.timeline if at.phase == FORWARD and at.number <= head]
    # Temporaries come and go, so compare the least that was held in each third of the pass.
    third = len(held) // 3
    if not third:
        return None
    first, second, last = min(held[:third]), min(held[third:-third]), min(held[-third:])
    growth_bytes = 3 * min(second - first, last - second)
    # On the CPU, `held_bytes` misses small tensors. So also add up the saved storages that were
    # made well before the output head, and that were still held when the head ran.
    held_to_the_end = [
        saved
        for saved in step.storages
        if saved.maker and saved.number < head * 0.9 and head < saved.let_go_at <= step.count
    ]
    nbytes = max(growth_bytes, sum(saved.nbytes for saved in held_to_the_end))
    if not _is_notable(step, nbytes):
        return None
    size = f"about {format_bytes(nbytes)}"
    if step.uses_checkpointing:
        return (
            f"Checkpointed regions hold {size} where saved-tensor hooks cannot reach it, as "
            "selective checkpointing does with its cache. Turn selective checkpointing off, and "
            "let a MemoryBudget choose what to recompute."
        )
    casts = sum(
        saved.nbytes
        for saved in step.storages
        if saved.let_go_at > head and len(saved.shape) == 2 and "ToCopy" in saved.maker
    )
    if casts > nbytes / 2:
        return (
            f"Autocast's cache holds {size} of cast weights until its block ends, so they cannot "
            "leave. Pass `cache_enabled=False` to `torch.autocast`."
        )
    return (
        f"The model itself holds {size} more by the end of the forward pass, and that cannot be "
        "freed. If it is a key-value cache, pass `use_cache=False`. If it is each layer's hidden "
        "states or attentions, do not ask for them."
    )


def _small_storages(step: DeviceStep) -> str | None:
    if step.small_bytes <= sum(step.bytes_by_fate) / 4 or step.small_count < 10:
        return None
    return (
        f"Many small storages stayed: {step.small_count:,} are below `min_bytes`, and take "
        f"{format_bytes(step.small_bytes)} in all. A lower `min_bytes` lets them leave."
    )


def _everything_stayed(step: DeviceStep) -> str | None:
    reasons = Counter[str]()
    for saved in step.storages:
        reasons[saved.reason] += saved.nbytes
    if step.bytes_by_fate[KEPT] < sum(step.bytes_by_fate) or not reasons:
        return None
    [(reason, _)] = reasons.most_common(1)
    remedies = {
        Reason.FITS: "None had to leave, or none could. If there is room, use a larger batch.",
        Reason.NEWEST: "`keep_bytes` covers them all. Lower that to save memory.",
    }
    remedy = remedies.get(reason, f'The main reason was "{reason}".')
    return f"Every activation stayed in memory. {remedy}"


def _outside_the_forward_pass(step: DeviceStep) -> str | None:
    _, saved, rest = step.split(step.peak)
    if rest <= saved:
        return None
    if step.peak.phase == BETWEEN:
        return (
            "The peak came after the `with` block and before backward reached it. If the loss is "
            "computed there, move it into the block, and look at the size of its logits."
        )
    # Where every layer needs the same, a slight drift is enough to put the peak in the last one.
    halfway = max((at.peak_bytes for at in step.timeline if at.number >= step.count / 2), default=0)
    is_at_the_end = step.peak.phase == BACKWARD and step.peak.number < step.count / 10
    if is_at_the_end and _is_notable(step, step.peak.peak_bytes - halfway):
        return (
            "The peak came at the end of backward, where gradients fill the memory, so moving more "
            "activations cannot lower it. Train fewer parameters, or shard them."
        )
    return None
