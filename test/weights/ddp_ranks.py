"""Two ranks train with DDP, with and without `manage`. The argument is an empty directory."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from offload_support import assert_identical
from weights.models import Model, budget_of, names_away, step, values


def train(rank, budget):
    model = Model(checkpoints=True)
    for layer in model.layers:  # DDP gives rank 1 the values of rank 0.
        layer.mixer.add_(rank)
        layer.experts[0].weight.add_(rank)
    optimizer = torch.optim.AdamW(model.parameters())
    if budget:
        assert names_away(budget.manage(model, optimizer))
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    for seed in range(3):
        step(wrapper, budget, seed=2 * seed + rank)
        optimizer.step()
    return values(model)


def main(rank, directory):
    store = dist.FileStore(str(directory / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    assert_identical(train(rank, budget_of(directory=directory)), train(rank, None))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
