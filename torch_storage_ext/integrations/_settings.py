"""What the settings of a transformers trainer mean for the budget, and for chunks."""

from torch import nn
from transformers import TrainingArguments

from torch_storage_ext.integrations._shared import logger


def explain_settings(args: TrainingArguments, model: nn.Module | None) -> None:
    """Logs one line for each setting that takes work away from the budget."""
    if args.torch_compile:
        logger.warning(
            "With torch_compile=True, the budget gets a graph's activations only when the graph "
            "has ended, too late to lower the forward pass's peak. To hold a tight limit, turn it "
            "off and compile each layer with layer.compile()."
        )
    if model is not None and any(map(_offloads_checkpoints, model.modules())):
        logger.warning(
            "With checkpointing's offload=True, each layer's input is copied to the host whatever "
            "the limit is, and the budget never sees it. Turn it off, and the budget will offload "
            "those inputs only when it needs the room."
        )


def refuse_unchunkable_settings(args: TrainingArguments, option: str) -> None:
    """These would also fail in the first step, but might run out of memory before they did."""
    if args.torch_compile:
        setting = "torch_compile=True"
        if option == "chunk_loss":
            setting += ". Compile each layer with layer.compile() instead"
    elif args.n_gpu > 1:
        setting = "DataParallel. Start one process for each GPU, as torchrun does"
    else:
        return
    raise ValueError(f"{option}=True cannot be used with {setting}.")


def _offloads_checkpoints(module: nn.Module) -> bool:
    # The setting may have come from the trainer or from the user's own call. transformers records
    # it only in the function that it gives each layer, which is then built around `save_on_cpu`.
    partial = getattr(module, "_gradient_checkpointing_func", None)
    code = getattr(getattr(partial, "func", None), "__code__", None)
    is_on = bool(getattr(module, "gradient_checkpointing", False))
    return is_on and code is not None and "save_on_cpu" in code.co_names
