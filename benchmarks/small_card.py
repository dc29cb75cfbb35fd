"""transformers' `Trainer` with Llama-3-8B's layers and LoRA, on a card that is made small.

    python benchmarks/small_card.py [--layers 8] [--bits 16 4]

The first card just holds `every_n_layers=2`. The second lacks room for half of the weights under
checkpointing. A real one is cut down with ballast. Times are those of the last of six steps, on
2 x 2,048 tokens. A real card uses Liger's kernels, and 4-bit weights, where those are installed.
"""

import contextlib
import copy
import gc
import importlib.util
import os
import sys
import tempfile
import traceback
import warnings

import peft
import torch
import transformers
from torch import nn

import torch_storage_ext as tse
from comparison.arguments import positive
from comparison.language import silence_transformers
from hardware import (
    Hardware,
    argument_parser,
    make_deterministic,
    print_heading,
    print_row,
    sim_device,
)
from sim_device import llama
from torch_storage_ext.integrations.transformers import MemoryBudgetCallback

STEPS = 6
# Each has its settings for checkpointing, and for the callback if it has one.
MODES = {
    "Checkpointing": ({}, None),
    "`every_n_layers=2`": ({"every_n_layers": 2}, None),
    "`offload=True`": ({"offload": True}, None),
    "`MemoryBudgetCallback()`": ({}, {}),
    "The same, with `manage_model`": ({}, {"manage_model": True}),
}


def is_installed(package):
    return importlib.util.find_spec(package) is not None


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, hardware):
        self.hardware, self.ends = hardware, []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(self.hardware.finished_at())


def quantize(model, device):
    import bitsandbytes

    for parent in list(model.model.modules()):
        for name, linear in list(parent.named_children()):
            if isinstance(linear, nn.Linear):
                sizes = linear.in_features, linear.out_features
                packed = bitsandbytes.nn.Linear4bit(
                    *sizes, False, torch.bfloat16, device="meta", quant_type="nf4"
                )
                packed.weight = bitsandbytes.nn.Params4bit(
                    linear.weight.data.cpu(), requires_grad=False, quant_type="nf4", module=packed
                )
                setattr(parent, name, packed.to(device))
    model.is_loaded_in_4bit = True  # peft chooses its layers by this.


class Job:
    """It keeps the model on the CPU, and trains a copy of it in each run."""

    def __init__(self, hardware, layers, bits):
        self.hardware = hardware
        scale = llama.SCALE if hardware.simulated else 1
        torch.manual_seed(0)
        model = llama.llama(hardware.device, layers, scale)
        if bits == 4:
            quantize(model, hardware.device)
        self.weight_bytes = sum(each.nbytes for each in model.parameters())
        lora = peft.LoraConfig(r=max(16 // scale, 1), target_modules="all-linear")
        self.model = peft.get_peft_model(model, lora).cpu()
        rows = torch.randint(model.config.vocab_size, (2 * STEPS, 2048 // scale))
        self.data = [{"input_ids": row, "labels": row} for row in rows]

    def run(self, mode, card_bytes=None):
        """The peak, what was reserved, the last step's time and the loss."""
        sim_device.free_leftovers()
        torch.accelerator.reset_peak_memory_stats()
        with (
            self.hardware.card(card_bytes) if card_bytes else contextlib.nullcontext(),
            tempfile.TemporaryDirectory() as folder,
        ):
            return self._train(*MODES[mode], folder)

    def _train(self, checkpointing, options, folder):
        simulated, model = self.hardware.simulated, copy.deepcopy(self.model)
        callbacks = [stopwatch := Stopwatch(self.hardware)]
        if options is not None:
            budget = llama.budget() if simulated else tse.MemoryBudget()
            callbacks.append(MemoryBudgetCallback(budget, **options))
            if options:
                budget.manage(model, device=self.hardware.device)
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False, **checkpointing},
            use_liger_kernel=not simulated and is_installed("liger_kernel"),
            dataloader_pin_memory=not simulated,
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # With more, the trainer would use DataParallel.
        trainer = transformers.Trainer(
            model.to(self.hardware.device), arguments, train_dataset=self.data, callbacks=callbacks
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
        peaks = torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()
        return *peaks, stopwatch.ends[-1] - stopwatch.ends[-2], loss


def print_table(job):
    """Returns what went wrong."""
    checkpointing, every_other, offload, budget, managing = MODES
    peak_bytes, reserved_bytes, seconds, loss = job.run(checkpointing)
    roomy_bytes, small_bytes = (
        int(1.05 * job.run(every_other)[1]),
        reserved_bytes - job.weight_bytes // 2,
    )
    cards = {
        "the first": (roomy_bytes, MODES),
        "the second": (small_bytes, [offload, budget, managing]),
    }
    print_heading("Card", "Mode", "Peak", "Reserved, of the card", "Step", "Loss")
    problems = []
    for card, (card_bytes, modes) in cards.items():
        for mode in modes:
            try:
                peak, reserved, own_seconds, own_loss = job.run(mode, card_bytes)
                trouble = job.hardware.take_race_reports()[:3] + ["OTHER"] * (own_loss != loss)
                cells = (
                    f"{peak / peak_bytes:.2f}x",
                    f"{reserved / card_bytes:.0%}",
                    f"{own_seconds / seconds:.2f}x",
                    "; ".join(trouble) or "identical",
                )
            except torch.OutOfMemoryError:
                must_fit = mode == managing or (card_bytes == roomy_bytes and mode == budget)
                cells, trouble = ("", "", "", "out of memory"), ["out of memory"] * must_fit
            except Exception as error:
                cells, trouble = (
                    ("", "", "", f"FAILED: {type(error).__name__}"),
                    [traceback.format_exc()],
                )
            print_row(card, mode, *cells)
            problems += [f"{mode}: {each}" for each in trouble]
            gc.collect()
    return problems


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--layers", type=positive, default=8)
    parser.add_argument("--bits", nargs="+", type=int, choices=[16, 4], default=[16, 4])
    options = parser.parse_args()
    make_deterministic()
    silence_transformers()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep")  # The peak shows that.
    warnings.filterwarnings(
        "ignore", "`gradient_checkpointing"
    )  # Older releases have only this name.

    hardware, problems = Hardware(options.sim_device), []
    if hardware.simulated:
        os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
        torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels.
    print(
        f"{hardware}. Layers: {options.layers}. Ratios are against checkpointing on a whole card."
    )
    for bits in options.bits:
        if bits == 4 and not is_installed("bitsandbytes"):
            print("\nLeft out, as bitsandbytes is not installed: 4-bit weights.")
            continue
        print(f"\nWith weights of {bits} bits:\n", flush=True)
        with hardware.h100(), hardware.expandable_segments():
            problems += print_table(Job(hardware, options.layers, bits))
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
