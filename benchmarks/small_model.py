"""The processor time of a step that is bound by the host, as a small model's is on a GPU.

    python benchmarks/small_model.py [--layers 24] [--rounds 30]

The model is Llama with LoRA, on CPU tensors so tiny that their arithmetic takes next to no time.
Everything fits, and every saved tensor is taken up as a GPU's large ones would be. The modes take
turns, and each ratio is the median over the rounds.
"""

import argparse
import contextlib
import functools
import statistics
import time

import torch
from torch.autograd.graph import saved_tensors_hooks

import torch_storage_ext as tse
from comparison.arguments import positive
from comparison.language import checkpoint_layers, language_loss, load_model, with_lora
from comparison.turns import WARM_UP_STEPS

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
TOKENS = 8


def stepper(layers, *, checkpointing=False, context=contextlib.nullcontext, manages=False):
    model = with_lora(load_model(None, num_hidden_layers=layers, **SHAPE))
    if checkpointing:
        checkpoint_layers(model)
    context = context()
    if manages:
        context.manage(model)
    tokens = torch.randint(SHAPE["vocab_size"], (1, TOKENS))

    def step():
        model.zero_grad()
        began = time.process_time()
        with context:
            loss = language_loss(model, tokens)
        loss.backward()
        return time.process_time() - began

    return step


BUDGET = functools.partial(tse.MemoryBudget, min_bytes=0)
IDLE_HOOKS = functools.partial(saved_tensors_hooks, torch.Tensor.detach, lambda saved: saved)
MODES = {
    "Plain training": {},
    "Saved-tensor hooks that do nothing": {"context": IDLE_HOOKS},
    "Checkpointing": {"checkpointing": True},
    "`MemoryBudget`": {"checkpointing": True, "context": BUDGET},
    "The same, with `manage`": {"checkpointing": True, "context": BUDGET, "manages": True},
    "`MemoryBudget`, checkpointing off": {"context": BUDGET},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=positive, default=24)
    parser.add_argument("--rounds", type=positive, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    steps = [stepper(options.layers, **settings) for settings in MODES.values()]
    rounds = [[step() for step in steps] for _ in range(WARM_UP_STEPS + options.rounds)]
    del rounds[:WARM_UP_STEPS]
    print("| Mode | Processor time, ms | Against plain training |\n|---|---|---|")
    for index, name in enumerate(MODES):
        seconds = statistics.median(each[index] for each in rounds)
        ratio = statistics.median(each[index] / each[0] for each in rounds)
        print(f"| {name} | {seconds * 1e3:.0f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
