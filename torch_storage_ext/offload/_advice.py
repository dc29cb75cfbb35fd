"""Says what set a step's peak or slowed it, and what to try next."""

import re
import sys
from collections import Counter
from collections.abc import Callable

import torch

from torch_storage_ext.offload._arguments import format_bytes
from torch_storage_ext.offload._facts import (
    BACKWARD,
    BETWEEN,
    EVALUATION,
    FORWARD,
    KEPT,
    OFFLOADED,
    DeviceStep,
    SavedStorage,
    is_compiled,
    is_opaque,
    op_name,
)
from torch_storage_ext.offload._second_runs import explain_second_runs
from torch_storage_ext.offload._segments import REFUSED
from torch_storage_ext.offload.stats import Reason

_MAX_NOTES = 2
# A cause is named only if it explains this share of what the step added to the memory in use.
_NOTABLE_SHARE = 0.15
# What the model holds is found as a difference of totals, which copies in flight move by this much.
_LEAST_HELD_BYTES = 2 << 20
_LOSS_OP = re.compile(r"log_softmax|logsumexp|log_?prob|cross_?entropy", re.IGNORECASE)
# The output head saves its input, and perhaps a cast of it, just before the loss saves the logits.
_SAVES_IN_HEAD = 3
# A promise that a step will fit allows for this much error in its least peak.
_PROMISE_MARGIN = 1.35

_MANAGE = "Pass manage_model=True to MemoryBudgetCallback, or call budget.manage(model, optimizer)."
ONE_STEP_BUDGETS = (
    "A new MemoryBudget is being made for each step, so every step is a first one, which knows "
    "nothing and is cautious. Make the budget once, before the loop."
)


def advise(step: DeviceStep) -> list[str]:
    """Returns the most useful notes, if there are any. Each check returns a note or None."""
    second_runs = explain_second_runs(step)
    notes = _notes(step, _one_step_budgets, _only_copying, _stranded) + second_runs
    for name, peak in step.other_peaks.items():
        if 0 < (step.limit_bytes or 0) < peak.certain_bytes:
            remedy = remedy_between_steps(name, is_managed=step.managed_bytes > 0)
            notes.append(f"The limit was passed in {name}. {remedy}")
    if step.misses_its_limit:
        return notes + explain_miss(step)
    return notes + (
        _notes(step, *_CAUSES, _weights, _mlp)
        or ([] if second_runs else _notes(step, _everything_stayed))
        or _notes(step, _outside_the_forward_pass)
    )


def explain_miss(step: DeviceStep) -> list[str]:
    """Returns at least one note, each with a cause and a remedy."""
    return _notes(step, _state_fills_the_limit) or (
        _notes(step, _could_not_leave, *_CAUSES)
        or _notes(step, _outside_the_forward_pass)
        or [_needed_at_once(step)]
    ) + _notes(step, _weights, _mlp)


def remedy_between_steps(name: str, *, is_managed: bool) -> str:
    if name == EVALUATION:
        return "Give each of its batches fewer tokens, or raise the limit."
    if is_managed:
        return "Use a fused optimizer of torch.optim, or raise the limit."
    return "Pass manage_model=True, which puts the optimizer under the limit too."


def _notes(step: DeviceStep, *checks: Callable[[DeviceStep], str | None]) -> list[str]:
    return [note for check in checks if (note := check(step))][:_MAX_NOTES]


def _enough(step: DeviceStep) -> str:
    """A limit for a step that has missed its own. With more room a budget evicts later."""
    return format_bytes(int(step.resting_bytes + _PROMISE_MARGIN * step.rise_bytes))


def _is_notable(step: DeviceStep, nbytes: float) -> bool:
    # The CPU's small tensors may fit into memory that the process already had.
    return nbytes > _NOTABLE_SHARE * max(step.rise_bytes, step.peak.saved_bytes) > 0


def _one_step_budgets(step: DeviceStep) -> str | None:
    return ONE_STEP_BUDGETS if step.number == 1 and step.replaced_budgets else None


def _only_copying(step: DeviceStep) -> str | None:
    offloaded = [saved for saved in step.storages if saved.fate == OFFLOADED]
    nbytes = sum(saved.nbytes for saved in offloaded)
    opaque = sum(
        each.nbytes for each in offloaded if is_opaque(each.maker) or is_opaque(each.reader)
    )
    can_replay = torch.__version__ >= "2.13"
    if (
        not step.terms
        or not step.terms.may_recompute
        or step.uses_checkpointing
        or (opaque if can_replay else nbytes) <= nbytes / 3
    ):
        return None
    # Checkpointing would run about that share of the forward pass again.
    again_seconds = step.forward_seconds * nbytes / sum(step.bytes_by_fate)
    if (step.copy_seconds() or 0) + step.disk_seconds <= again_seconds:
        return None
    if opaque <= nbytes / 3:
        return (
            "The step waited for copies, because before torch 2.13 the budget cannot recompute "
            "single ops. Turn checkpointing on, or upgrade torch."
        )
    return (
        "The step waited for copies: custom Functions or compiled layers saved "
        f"{format_bytes(opaque)} that the budget cannot recompute by itself. Turn checkpointing "
        "on, and it will run a layer again where that is faster."
    )


def _stranded(step: DeviceStep) -> str | None:
    terms, nbytes = step.terms, step.stranded_bytes
    is_refused = step.expandable_segments == REFUSED
    if not terms or not is_refused or not step.has_evicted:
        return None
    # It matters only if it took room that the limit would have let the step use.
    if terms.limit_bytes + nbytes <= terms.capacity_bytes or nbytes < 0.05 * terms.capacity_bytes:
        return None
    return (
        f"The allocator stranded up to {format_bytes(nbytes)} in partly used segments, so more had "
        "to leave. Take expandable_segments:False out of the allocator's options."
    )


def _state_fills_the_limit(step: DeviceStep) -> str | None:
    if step.state_bytes < (step.limit_bytes or 0):
        return None
    note = f"The limit leaves no room for the step. Raise it to at least {_enough(step)}"
    if step.managed_bytes or _unmanaged_bytes(step) == 0:
        return f"{note}, or train fewer parameters."
    return f"{note}, or let frozen weights and the optimizer's state leave too. {_MANAGE}"


def _unmanaged_bytes(step: DeviceStep) -> int | None:
    """What `manage` could move. Unless it is told, the CPU cannot tell that from Python's own."""
    if step.census:
        return 0 if step.managed_bytes else step.census.frozen_bytes + step.census.optimizer_bytes
    trained_bytes = step.old_gradient_bytes + step.new_gradient_bytes
    nbytes = step.state_bytes - trained_bytes - step.old_gradient_bytes
    return None if step.device.type == "cpu" else nbytes * (nbytes > step.state_bytes / 20)


def _weights(step: DeviceStep) -> str | None:
    nbytes = _unmanaged_bytes(step) or 0
    is_short = step.has_evicted or step.misses_its_limit or step.chunks_mlp
    share = _NOTABLE_SHARE if step.chunks_mlp else 0.5
    if not step.terms or not is_short or nbytes <= share * (step.least_peak_bytes or 0):
        return None
    return (
        f"Frozen weights and the optimizer's state take {format_bytes(nbytes)} of the peak, and "
        f"could leave too. {_MANAGE}"
    )


def _mlp(step: DeviceStep) -> str | None:
    if not step.chunk_growth or step.chunks_mlp:
        return None
    return (
        "With the loss in chunks, one layer's MLP bounds the length. Pass chunk_mlp=True to "
        "MemoryBudgetCallback, or in a loop of your own use chunked_mlp(model)."
    )


def _could_not_leave(step: DeviceStep) -> str | None:
    nbytes = sum(
        saved.nbytes
        for saved in step.storages
        if saved.fate == KEPT and saved.reason == Reason.CANNOT_LEAVE
    )
    if not step.terms or not _is_notable(step, min(nbytes, step.peak.saved_bytes)):
        return None
    if not step.terms.may_recompute:
        cause, remedy = "recompute=False", "Allow one of the two."
    elif step.uses_checkpointing:
        cause, remedy = "they lie between the checkpointed regions", "Pass offload=True."
    else:
        cause = "the budget cannot run the code that made them again"
        remedy = (
            "Turn checkpointing on, which lets it run whole layers again, or pass offload=True."
        )
    return (
        f"{format_bytes(nbytes)} of activations could not leave, because offload=False and "
        f"{cause}. {remedy}"
    )


def _needed_at_once(step: DeviceStep) -> str:
    least_bytes = step.least_peak_bytes or step.peak.peak_bytes
    where = f" at {op_name(step.peak_op)}" if step.peak_op else ""
    if least_bytes <= (step.limit_bytes or 0):
        if step.terms and not step.terms.may_offload:
            return "Recomputing alone did not free enough. Pass offload=True, or raise the limit."
        return (
            f"Memory rose{where} by more than the budget had foreseen, and it can act only between "
            "ops. Keep using this budget, as it leaves room for that in later steps."
        )
    return (
        f"The tensors that are in use at once{where} do not fit, and no budget can move those. "
        f"Give each step fewer tokens, or raise the limit to {_enough(step)}."
    )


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


def _saved_by_the_loss(step: DeviceStep) -> list[SavedStorage]:
    """A loss may save the logits whole, one sequence at a time, or only what it makes them from."""
    found = [
        saved
        for saved in step.storages
        if _LOSS_OP.search(op_name(saved.maker)) or _LOSS_OP.search(op_name(saved.reader))
    ]
    largest = max((saved.nbytes for saved in found), default=0)
    return [saved for saved in found if saved.nbytes > largest / 4]


def _held_until(step: DeviceStep, save: int) -> list[int]:
    return [at.held_bytes for at in step.timeline if at.phase == FORWARD and at.number <= save]


def _logits(step: DeviceStep) -> str | None:
    saves = _saved_by_the_loss(step)
    # A budget may fill its limit anywhere, so also look at where it had no choice.
    neediest = max(step.timeline, key=lambda at: at.needed_bytes - at.gradient_bytes)
    number = max(step.peak.number, neediest.number * bool(step.terms))
    if not saves or step.chunk_growth or number < saves[0].number - _SAVES_IN_HEAD:
        return None
    nbytes = sum(saved.nbytes for saved in saves)
    # What the model held already, such as a key-value cache, is not the loss's.
    held = _held_until(step, saves[0].number - _SAVES_IN_HEAD)
    temporary_bytes = step.split(step.peak)[2] - max([0, *held[-1:]])
    if _is_notable(step, nbytes) and not is_opaque(saves[0].reader):
        cause = f"they take {format_bytes(nbytes)}, and the loss needs several such tensors at once"
    elif _LOSS_OP.search(op_name(step.peak_op)) and _is_notable(step, temporary_bytes):
        cause = f"the loss works on {format_bytes(temporary_bytes)} at once"
    else:
        return None
    if "transformers" not in sys.modules:
        return f"The logits set the peak: {cause}. Checkpoint the head and the loss in chunks."
    return (
        f"The logits set the peak: {cause}. Pass chunk_loss=True to MemoryBudgetCallback, or in a "
        "loop of your own use chunked_loss(model)."
    )


def _held_elsewhere(step: DeviceStep) -> str | None:
    """Finds memory that grows with each layer, and that something besides autograd holds."""
    logits = _saved_by_the_loss(step)
    head = logits[0].number - _SAVES_IN_HEAD if logits else step.count
    held = _held_until(step, head)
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
    if nbytes < _LEAST_HELD_BYTES or not _is_notable(step, nbytes):
        return None
    size = f"about {format_bytes(nbytes)}"
    if step.uses_checkpointing:
        return (
            f"Checkpointed regions hold {size} where saved-tensor hooks cannot reach it, as "
            "selective checkpointing does with its cache. Use plain checkpointing, and "
            "let a MemoryBudget choose what to keep."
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
    if step.has_evicted or not reasons:
        return None
    [(reason, _)] = reasons.most_common(1)
    remedies = {
        Reason.FITS: "None had to leave, so there is room for a larger batch.",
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


_CAUSES = _failed_writes, _wholly_compiled, _logits, _held_elsewhere, _small_storages
