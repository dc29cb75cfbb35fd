"""Whether an accelerator's kernels can read and write a weight that lies in pinned host memory.

    python benchmarks/weight_at_home.py

`manage` rests on that. Each use runs outside any block, on a weight that is on the card and on its
twin at home. The results and the weights afterwards must have the same bits.
"""

import copy
import importlib.util
import sys
import traceback

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import torch_storage_ext as tse
from hardware import (
    Hardware,
    argument_parser,
    make_deterministic,
    print_heading,
    print_row,
    sim_device,
)
from sim_device import llama
from torch_storage_ext import _C

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON:
    import triton
    import triton.language as tl

    @triton.jit
    def double_in_place(values, block: tl.constexpr):
        places = values + tl.program_id(0) * block + tl.arange(0, block)
        tl.store(places, tl.load(places) * 2)


def unseen_kernel(weight, x):
    if weight.device.type == "sim":
        sim_device.launch(lambda values: values.mul_(2), updates=[weight])
    else:
        double_in_place[(weight.numel() // 1024,)](weight, block=1024)
    return x


def convolution(weight, x):
    return F.conv2d(x.view(1, len(weight), 32, -1), weight.view(-1, len(weight), 2, 2))


def fused_adamw(weight, x):
    """The weight stands for the first moment."""
    parameter = nn.Parameter(x[: len(weight)].clone())
    parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW([parameter], fused=True)
    optimizer.state[parameter] = {
        "step": torch.zeros((), device=x.device),
        "exp_avg": weight,
        "exp_avg_sq": torch.ones_like(weight),
    }
    optimizer.step()
    return parameter


USES = {
    "A product": lambda weight, x: F.linear(x, weight),
    "A lookup": lambda weight, x: F.embedding(torch.arange(64, device=x.device), weight),
    "A convolution": convolution,
    "An op that writes": lambda weight, x: weight.add_(1)[0],
    "Triton": unseen_kernel,
    "`.cpu()`": lambda weight, x: weight.cpu(),
    "safetensors": lambda weight, x: safetensors.torch.load(safetensors.torch.save({"w": weight}))[
        "w"
    ],
    "Fused AdamW": fused_adamw,
}


def timed(hardware, use, weight, x):
    """The second of two runs, and all that they have made or changed."""
    for _ in range(2):
        began = hardware.finished_at()
        result = use(weight, x)
        seconds = hardware.finished_at() - began
    return seconds, [each.detach().cpu() for each in (result, weight)]


def compare(hardware, use, width):
    torch.manual_seed(0)
    on_card = nn.Linear(width, width, bias=False, device=hardware.device, dtype=torch.bfloat16)
    at_home = copy.deepcopy(on_card.requires_grad_(False))
    x = torch.randn(width, width, device=hardware.device, dtype=torch.bfloat16)
    budget = tse.MemoryBudget(0, min_bytes=0)
    if _C.Weight.of(budget.manage(at_home).weight).place() != "at home":
        raise RuntimeError("the weight has not left the card")
    (near, expected), (far, found) = (
        timed(hardware, use, m.weight.data, x) for m in (on_card, at_home)
    )
    problems = hardware.take_race_reports()[:3]
    problems += ["OTHER BITS"] * (not all(map(torch.equal, found, expected)))
    return f"{near * 1e3:.2f}", f"{far * 1e3:.2f}", "; ".join(problems) or "identical"


def main():
    options = argument_parser(__doc__).parse_args()
    make_deterministic()
    hardware, problems = Hardware(options.sim_device), []
    print(f"{hardware}. The weight is 4,096 x 4,096, in bf16.\n")
    print_heading("Use", "On the card, ms", "At home, ms", "Bits")
    for name, use in USES.items():
        if use is unseen_kernel and not (hardware.simulated or HAS_TRITON):
            print_row(name, "", "", "left out, as triton is not installed")
            continue
        try:
            with hardware.h100():
                cells = compare(hardware, use, 4096 // (llama.SCALE if hardware.simulated else 1))
            problems += [f"{name}: {cells[-1]}"] * (cells[-1] != "identical")
        except Exception as error:
            cells = "", "", f"FAILED: {type(error).__name__}"
            problems.append(f"{name}: {traceback.format_exc()}")
        print_row(name, *cells)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
