"""Small models with frozen weights, and what the tests of `manage` ask of them."""

import contextlib
import mmap

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from torch_storage_ext import _C

WIDTH = 64
WEIGHT_BYTES = WIDTH * WIDTH * 4
ignores_misses = pytest.mark.filterwarnings("ignore:MemoryBudget could not keep")


class Layer(nn.Module):
    """Two frozen experts, a large buffer and an adapter."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.requires_grad_(False)
        self.register_buffer("mixer", torch.randn(WIDTH, WIDTH) / 8)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))

    def forward(self, x):
        expert = self.experts[int(x.sum() > 0)]
        return (expert(x) @ self.mixer + self.adapter(x)).tanh()


class Model(nn.Module):
    """Its head is tied to one of its two embeddings."""

    def __init__(self, layers=4, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(WIDTH, WIDTH), nn.Embedding(WIDTH, WIDTH)
        self.requires_grad_(False)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.words.weight
        self.checkpoints = checkpoints

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(len(tokens), device=tokens.device))
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return self.head(x).square().mean()


def budget_of(limit=0, **settings):
    """With the default limit, it sends home everything that can go."""
    return tse.MemoryBudget(limit, min_bytes=WEIGHT_BYTES // 2, **settings)


def tokens_for(model, seed=0):
    tokens = torch.randint(WIDTH, (8,), generator=torch.Generator().manual_seed(seed))
    return tokens.to(next(model.parameters()).device)


def step(model, budget=None, seed=0):
    """The loss and the gradients."""
    model.zero_grad()
    with budget or contextlib.nullcontext():
        loss = model(tokens_for(model, seed))
    loss.backward()
    return [loss.detach().cpu(), *(p.grad.cpu() for p in model.parameters() if p.grad is not None)]


def values(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def is_away(tensor):
    weight = _C.Weight.of(tensor)
    return weight is not None and weight.place() == "at home"


def names_away(model):
    return [name for name, tensor in model.state_dict().items() if is_away(tensor)]


def resident_bytes():
    """As a budget counts them, without the block pool's free pages."""
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * mmap.PAGESIZE - _C.block_pool_stats()[2]
