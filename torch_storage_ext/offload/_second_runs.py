"""Says why checkpointed regions ran again although there was memory for them."""

from torch_storage_ext.offload._facts import DeviceStep, op_name

_MOVE_IT = "Move that out of the checkpointed function."
# In the order of `Doubt::Cause` in csrc/offload/rebuild/audit.h, from the second on.
_DOUBTS = (
    "they write to a tensor from outside, as batch norm does to its statistics, and a second run "
    "writes again. Checkpoint only the layers that do not, or put such norms in eval mode.",
    "a tensor that they read was changed or replaced before backward. Make that change after it.",
    "they draw from a generator that checkpointing does not put back. Use torch's default one, "
    "with preserve_rng_state=True.",
    f"they communicate with other ranks, which must all choose alike. {_MOVE_IT}",
    "an earlier backward pass had used what they saved. Add the losses up, and call backward once.",
    "the region around them did. Checkpoint at one level only.",
    f"they run a compiled graph that needs no gradient, whose writes cannot be seen. {_MOVE_IT}",
    "backward ran under other settings than they did, such as another kernel for attention. Keep "
    "the settings the same in both passes.",
    "they store a tensor that they made, as `self.mean = ...` or a key-value cache does. Return it "
    "instead, or pass use_cache=False.",
    "they save tensors on two devices. Checkpoint each device's part by itself.",
    "they were differentiated before they had ended, or raised. Take such gradients outside them.",
)


def explain_second_runs(step: DeviceStep) -> list[str]:
    terms = step.terms
    if not terms or not terms.limit_bytes:
        return []
    has_room = step.plain_peak_bytes <= terms.limit_bytes
    if not step.regions:
        return [note] if has_room and (note := _left_to_torch(step)) else []
    notes = [
        f"{count:,} of {step.regions:,} regions ran again whatever the memory"
        f"{f', at {op_name(op)}' if op else ''}: {_DOUBTS[cause - 1]}"
        for cause, (count, op) in step.second_runs.items()
        if cause and not step.refused_regions
    ]
    if has_room and (0 in step.second_runs or (step.second_runs and step.refused_regions)):
        notes.append(f"Regions ran again although all would have fitted. {_caution(step)}")
    return notes


def _left_to_torch(step: DeviceStep) -> str | None:
    if any(saved.reader.startswith("CheckpointFunction") for saved in step.storages):
        cause = "it is reentrant. Pass use_reentrant=False to torch's checkpoint"
    elif not step.uses_checkpointing or step.state_tensor_bytes is None:
        return None
    elif step.terms and not step.terms.may_recompute:
        cause = "of recompute=False. Leave that out"
    else:
        cause = (
            "it has a context_fn of its own, or runs in paused() or under other hooks. Drop those"
        )
    return f"Checkpointing ran every region again, because {cause}, and the budget will keep them."


def _caution(step: DeviceStep) -> str:
    if step.refused_regions and step.fetched_weight_bytes:
        return "Weights were on their way back, and later steps will keep the regions."
    if step.refused_regions:
        return "A step of this size has run out of memory before. A new budget would forget that."
    if step.number == 1:
        return "A first step knows nothing of the loss yet. Keep this budget, and later ones will."
    return (
        "The step came close to the limit, or was unlike the last, and the budget left room for "
        "error. A higher limit keeps them."
    )
