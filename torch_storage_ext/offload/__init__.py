"""Training in less memory. docs/architecture.md explains how the parts fit."""

from torch_storage_ext.offload._budget import MemoryBudget
from torch_storage_ext.offload._offloader import ActivationOffloader
from torch_storage_ext.offload._report import StepReport
from torch_storage_ext.offload.stats import OffloadStats

__all__ = ["ActivationOffloader", "MemoryBudget", "OffloadStats", "StepReport"]
