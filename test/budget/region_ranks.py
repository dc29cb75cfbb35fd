"""Two ranks whose budgets choose differently. test_real_stacks.py runs this under torchrun."""

import contextlib
import datetime

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_storage_ext as tse
from offload_support import assert_identical, mlp


class Reduces(nn.Module):
    """A second run of it on one rank alone would wait for ever."""

    def forward(self, x):
        total = x.detach().mean()
        dist.all_reduce(total)
        return (x * total).sin()


def ddp(layers):
    return nn.parallel.DistributedDataParallel(nn.Sequential(*map(checkpoint_wrapper, layers)))


def communicating(layers):
    return ddp([nn.Sequential(layer, Reduces()) for layer in layers])


def sharded(module):
    return fully_shard(module, mesh=init_device_mesh("cpu", (2,)))


def shards_around_regions(layers):
    return sharded(nn.Sequential(*(sharded(checkpoint_wrapper(layer)) for layer in layers)))


def regions_around_shards(layers):
    return sharded(nn.Sequential(*(checkpoint_wrapper(sharded(layer)) for layer in layers)))


def train(wrap, context):
    """Returns the gradients, and how often a layer ran in the last step."""
    torch.manual_seed(0)
    layers, runs = [mlp("cpu", layers=2) for _ in range(3)], []
    for layer in layers:
        layer[1].register_forward_pre_hook(lambda *_: runs.append(1))
    model = wrap(layers)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        runs.clear()
        with context:
            loss = model(torch.randn(32, 64)).square().sum()
        loss.backward()
    found = [parameter.grad for parameter in model.parameters()]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found], len(
        runs
    )


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    rank = dist.get_rank()
    fsdp2 = [shards_around_regions, regions_around_shards] if torch.__version__ >= "2.7" else []
    for wrap in [ddp, communicating, *fsdp2]:
        expected, _ = train(wrap, contextlib.nullcontext())
        found, runs = train(wrap, tse.MemoryBudget([None, 0][rank], min_bytes=0))
        assert_identical(found, expected)
        assert runs == (6 if rank == 1 or wrap is communicating else 3), (wrap, runs)
    print(f"rank {rank} has finished")
    dist.destroy_process_group()
