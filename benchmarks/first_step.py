"""Whether a tight limit holds from the first step on, on the simulated H100.

    python benchmarks/first_step.py [--stacks plain lora ...] [--layers 4] [--limits 1.05 1.2 1.5]

Limits are multiples of the least peak, which a limit of 0 gives. Each cell is the highest peak of
two steps against the limit. All of these are above the weights and gradients. "Penalty" adds the
norm of a gradient to the loss, which has to be differentiated again.
"""

import argparse
import sys

import torch

from comparison.arguments import positive
from hardware import Hardware, print_heading, print_row
from stack_bench import BUILDERS, StackBench


def add_penalty(stack):
    plain_loss, weight = stack.loss, stack.model.get_input_embeddings().weight

    def loss(tokens):
        value = plain_loss(tokens)
        (gradient,) = torch.autograd.grad(value, weight, create_graph=True)
        return value + gradient.float().square().sum()

    stack.model.set_attn_implementation("eager")  # The fused kind has no second derivative.
    stack.loss = loss
    return stack


def main():
    BUILDERS["penalty"] = lambda *arguments: add_penalty(BUILDERS["plain"](*arguments))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stacks", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--limits", nargs="+", type=float, default=[1.05, 1.2, 1.5])
    options = parser.parse_args()

    hardware, problems = Hardware(simulate=True), []
    print(f"{hardware}\n")
    print_heading("Stack", "Checkpointing", *(f"{each:g}x" for each in options.limits))
    for name in options.stacks:
        with hardware.h100():
            bench = StackBench(hardware, name, options.layers)
            for setting in ("off",) if name == "penalty" else ("on", "off"):

                def peak(nbytes, bench=bench, checkpointing=setting == "on"):
                    budget = bench.budget(nbytes)
                    return bench.measure(budget, checkpointing=checkpointing, steps=2).peak_bytes

                least = peak(0)
                ratios = [peak(each * least) / (each * least) for each in options.limits]
                print_row(name, setting, *(f"{each:.3f}x" for each in ratios))
                problems += [f"{name}, checkpointing {setting}: over the limit"] * (max(ratios) > 1)
        del bench, peak
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
