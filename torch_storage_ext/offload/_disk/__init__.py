"""Spill files, and the thread that writes and reads them."""

from torch_storage_ext.offload._disk.directory import spill_directory
from torch_storage_ext.offload._disk.spills import Disk, start_new_files

__all__ = ["Disk", "spill_directory", "start_new_files"]
