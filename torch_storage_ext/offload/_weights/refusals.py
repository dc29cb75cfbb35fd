"""What `manage` cannot serve. Each check comes before anything has moved."""

import shutil
import sys
from pathlib import Path

import torch
from torch import nn

from torch_storage_ext.offload._arguments import format_bytes
from torch_storage_ext.offload._machine import accelerator_capacity, available_host_bytes

_SHARDED_MODULES = {"FullyShardedDataParallel", "FSDPModule"}


def refusal(cause: str) -> RuntimeError:
    return RuntimeError(f"MemoryBudget cannot manage this model, because {cause}")


def check_model(model: nn.Module) -> None:
    classes = {base.__name__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    if classes & _SHARDED_MODULES or any(hasattr(each, "ds_id") for each in model.parameters()):
        raise refusal(
            "FSDP or DeepSpeed has sharded its weights, and moves them itself. Use that library's "
            "own offloading, or DistributedDataParallel."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_meta:
            continue
        if any(hasattr(module, "_hf_hook") for module in model.modules()):
            raise refusal(
                f"device_map has offloaded {name}, and moves it itself. Load the whole model on "
                "the CPU, and pass manage a device=."
            )
        raise refusal(f"{name} is on the meta device, and has no data. Load the weights first.")


def check_device(device: torch.device) -> None:
    if device.type == "cpu":
        if sys.platform != "linux":
            raise refusal("weights on the CPU can be managed only under Linux.")
        return
    module = None if device.type == "meta" else torch.get_device_module(device)
    if device.type not in ("cuda", "xpu") and not getattr(module, "addresses_pinned_memory", False):
        raise refusal(
            f"the kernels of {device} are not known to address pinned host memory. A backend whose "
            "kernels do says `addresses_pinned_memory = True` in its device module."
        )
    if is_capturing(device):
        raise refusal("a graph is being captured, and would hold addresses that later change.")


def is_capturing(device: torch.device) -> bool:
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def check_card(device: torch.device, trained_bytes: int) -> None:
    capacity = accelerator_capacity(device)
    if capacity is not None and trained_bytes > capacity:
        raise refusal(
            f"the parameters that require gradients take {format_bytes(trained_bytes)}, and "
            f"{device} can give {format_bytes(capacity)}. Only frozen weights can leave, so freeze "
            "them first, as peft.get_peft_model does."
        )


def check_host_memory(nbytes: int) -> None:
    if nbytes > (available := available_host_bytes()):
        raise refusal(
            f"what does not fit the limit needs {format_bytes(nbytes)} more of host memory, and "
            f"only {format_bytes(available)} is free."
        )


def check_disk(directory: Path, nbytes: int) -> None:
    if nbytes > (free := shutil.disk_usage(directory).free):
        raise refusal(
            f"what does not fit the limit takes {format_bytes(nbytes)}, and {directory} has only "
            f"{format_bytes(free)} free. Pass MemoryBudget another directory=."
        )
