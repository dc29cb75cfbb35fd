"""Launches a kernel that is written with torch ops, on whichever device its tensors are."""

import torch

import sim_device


def launch(kernel, *, reads=(), updates=(), writes=(), flops=0):
    """As `sim_device.launch`. On any other device the kernel's ops run there, and can be seen."""
    tensors = [*reads, *updates, *writes]
    if tensors[0].device.type == "sim":
        sim_device.launch(kernel, reads=reads, updates=updates, writes=writes, flops=flops)
        return
    with torch.no_grad():
        kernel(*(tensor.data for tensor in tensors))  # A write to `.data` bumps no version.
