"""The options of torch's caching allocator, which are one text for the whole process."""

import os

import torch

_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


def allocator_options() -> str:
    """The text that torch last parsed. Where it cannot say, the one that it started with."""
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def add_allocator_option(option: str) -> None:
    """torch resets some of the options that a text leaves out, so this repeats them all."""
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    setter = setter or getattr(torch._C, "_cuda_cudaCachingAllocator_set_allocator_settings", None)
    if setter is not None:
        setter(",".join(filter(None, [allocator_options().strip(", "), option])))
