"""Offloading and recomputation under DDP and FSDP2, each checked against the plain step.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py [--directory DIR]

Each rank has its own offloader or budget. They may share a directory, as spill files have no names.
"""

import argparse
import contextlib
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torch_storage_ext as tse

BLOCKS, DEPTH, WIDTH, BATCH, PASSES = 2, 3, 512, 64, 2


def make_block():
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(DEPTH)]
    return nn.Sequential(*layers)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(make_block() for _ in range(BLOCKS)))


def ddp():
    return nn.parallel.DistributedDataParallel(make_model())


def fsdp2():
    model, mesh = make_model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def gradients(model, batch, context=None):
    """Returns the gradients that several forward and backward passes have accumulated."""
    for _ in range(PASSES):
        with context or contextlib.nullcontext():
            loss = model(batch).sum()
        if context:
            context.synchronize()  # Only so that the byte counts below are exact.
        loss.backward()
    found = [parameter.grad for parameter in model.parameters()]
    return [grad.to_local() if isinstance(grad, DTensor) else grad for grad in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="for spill files")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(rank))
    # The input of every Linear and GELU but the first, which the caller holds.
    activation_bytes = PASSES * (2 * BLOCKS * DEPTH - 1) * batch.nbytes
    # FSDP2 does not run on the CPU in torch 2.6.
    for parallelize in (ddp, fsdp2) if torch.__version__ >= "2.7" else (ddp,):
        expected = gradients(parallelize(), batch)
        contexts = {
            "offloader": tse.ActivationOffloader(directory=options.directory),
            "budget": tse.MemoryBudget(0, directory=options.directory),
            "budget without offloading": tse.MemoryBudget(0, offload=False),
        }
        for name, context in contexts.items():
            identical = all(map(torch.equal, gradients(parallelize(), batch, context), expected))
            print(
                f"rank {rank} {parallelize.__name__} {name}: "
                f"gradients {'identical' if identical else 'DIFFERENT'}, "
                f"offloaded {context.stats.bytes_offloaded} and recomputed "
                f"{context.stats.bytes_recomputed} of {activation_bytes} activation bytes\n",
                end="",  # One write, so that the ranks' lines do not mix.
                flush=True,
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # torch's caches keep FSDP2's mesh, so gloo's threads outlive the group. One that frees a tensor
    # while Python shuts down aborts the process, with or without offloading.
    os._exit(0)
