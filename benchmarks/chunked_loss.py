"""Peak memory and step time of `Trainer` and `SFTTrainer`, with and without chunks (Linux).

    python benchmarks/chunked_loss.py [--limit 1.2GiB] [--rounds 3] [--trainers Trainer SFTTrainer]

For the least memory of the whole model on a long context, with the callback's other options:

    python benchmarks/chunked_loss.py --trainers SFTTrainer --layers 30 --length 8192 \\
        --limit 0GiB --options chunk_loss chunk_mlp manage_model \\
        --rounds 1 --untimed-steps 1 --timed-steps 1

The model is SmolLM2-135M, cut to four layers, with LoRA, in float32, on one sequence of 2,048
tokens. The trainers otherwise have their defaults. In each round every mode trains once, in a new
process. The peak is the most that any of those processes had resident, from its start to its end.
Times are medians over all steps but the first few of each run.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from comparison.arguments import positive
from comparison.language import DEFAULT_MODEL, silence_transformers, with_lora
from comparison.results import MIB
from comparison.turns import WARM_UP_STEPS
from torch_storage_ext.integrations.transformers import MemoryBudgetCallback

TRAINERS = ["Trainer", "SFTTrainer"]
OPTIONS = ["chunk_loss", "chunk_mlp", "manage_model"]


class Run(NamedTuple):
    peak_bytes: int
    seconds: list[float]
    cpu_seconds: list[float]
    loss: float


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, untimed_steps):
        self.untimed_steps = untimed_steps
        self.seconds, self.cpu_seconds = [], []

    def on_step_begin(self, *args, **kwargs):
        self.began = time.perf_counter(), time.process_time()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step > self.untimed_steps:
            self.seconds.append(time.perf_counter() - self.began[0])
            self.cpu_seconds.append(time.process_time() - self.began[1])


def make_trainer(kind, options, folder):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODEL, dtype=torch.float32, num_hidden_layers=options.layers
    )
    steps = options.untimed_steps + options.timed_steps
    rows = torch.randint(model.config.vocab_size, (steps, options.length)).tolist()
    data = [{"input_ids": row, "labels": row} for row in rows]
    settings = {
        "output_dir": folder,
        "max_steps": steps,
        "per_device_train_batch_size": 1,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if kind == "Trainer":
        arguments = transformers.TrainingArguments(**settings)
        return transformers.Trainer(with_lora(model), arguments, train_dataset=data)

    # Imported here, so that they take no memory in the other trainer's process.
    import datasets
    import trl

    datasets.disable_progress_bars()
    arguments = trl.SFTConfig(max_length=options.length, **settings)
    data = datasets.Dataset.from_list(data)
    return trl.SFTTrainer(with_lora(model), arguments, train_dataset=data)


def train(kind, is_chunked, options):
    silence_transformers()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        trainer, stopwatch = make_trainer(kind, options, folder), Stopwatch(options.untimed_steps)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(stopwatch)
        if is_chunked:
            flags = dict.fromkeys(options.options, True)
            trainer.add_callback(MemoryBudgetCallback(options.limit, **flags))
        loss = trainer.train().training_loss
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return Run(int(peak_kib) * 1024, stopwatch.seconds, stopwatch.cpu_seconds, loss)


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, *arguments).result()


def median(runs, field):
    return statistics.median(each for run in runs for each in getattr(run, field))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    add("--limit", default="1.2GiB", help="for the whole process")
    add("--options", nargs="+", choices=OPTIONS, default=["chunk_loss"], help="of the callback")
    add("--length", type=positive, default=2048, help="tokens in the sequence")
    add("--layers", type=positive, default=4)
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--rounds", type=positive, default=3)
    add("--untimed-steps", type=positive, default=WARM_UP_STEPS, help="in each run")
    add("--timed-steps", type=positive, default=3, help="in each run")
    options = parser.parse_args()

    print(f"{options.threads} compute thread(s), torch {torch.__version__}\n")
    print("| Trainer | Mode | Peak, MiB | Step, s | Ratio | CPU time, s | Ratio | Mean loss |")
    print("|---|---|---|---|---|---|---|---|")
    for kind in options.trainers:
        runs = {False: [], True: []}
        for number in range(options.rounds):
            for is_chunked in (False, True) if number % 2 == 0 else (True, False):
                runs[is_chunked].append(in_new_process(kind, is_chunked, options))
        for is_chunked, own in runs.items():
            names = ", ".join(f"`{each}`" for each in options.options)
            cells = [kind, f"{names} in {options.limit}" if is_chunked else "alone"]
            cells.append(f"{max(run.peak_bytes for run in own) / MIB:,.0f}")
            for field in ("seconds", "cpu_seconds"):
                seconds = median(own, field)
                cells += [f"{seconds:.2f}", f"{seconds / median(runs[False], field):.2f}"]
            print(f"| {' | '.join(cells)} | {own[0].loss:.5f} |", flush=True)


if __name__ == "__main__":
    main()
