"""Turns on the allocator's expandable segments, without which kept activations strand memory."""

import platform
import re
import sys

import torch

from torch_storage_ext._torch.allocator import add_allocator_option, allocator_options

TURNED_ON = "turned on by the budget"
REFUSED = "off, as you have set"

_has_turned_them_on = False


def use_expandable_segments(device: torch.device) -> str:
    """Turns them on unless the user has chosen or they would do harm. Says how they stand."""
    global _has_turned_them_on
    options = re.sub(r"\s", "", allocator_options())
    if chosen := re.findall(r"expandable_segments:(\w+)", options):
        if chosen[-1] == "False":
            return REFUSED
        return TURNED_ON if _has_turned_them_on else "on, as you have set"
    if obstacle := _obstacle(device, options):
        return f"off, because {obstacle}"
    add_allocator_option("expandable_segments:True")
    _has_turned_them_on = True
    # Segments from before would stay as they are, and go on serving requests.
    torch.get_device_module(device).empty_cache()
    return TURNED_ON


def _obstacle(device: torch.device, options: str) -> str | None:
    if sys.platform != "linux" or device.type == "mps" or "cudaMallocAsync" in options:
        return "this allocator lacks them"
    if "microsoft" in platform.release().lower():
        return "WSL's driver may refuse them"
    # Its sleep mode needs them off, and looks only at the environment to find out.
    return "vLLM is loaded" if "vllm" in sys.modules else None
