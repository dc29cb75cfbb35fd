"""LoRA-fine-tunes a language model within a memory budget, then compares the alternatives.

    python examples/finetune.py [--memory 1.5GiB] [--model NAME_OR_FOLDER] [--text FILE]

Your own training loop needs only a `tse.MemoryBudget` and the marked lines in `train`.
"""

import argparse
import functools
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

import torch_storage_ext as tse

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benchmarks"))

try:
    import psutil
    import transformers

    from comparison.arguments import positive
    from comparison.language import (
        DEFAULT_MODEL,
        checkpoint_layers,
        language_loss,
        load_model,
        lora_workload,
        silence_transformers,
        with_lora,
    )
    from comparison.modes import budget_mode
    from comparison.results import MIB, table
    from comparison.turns import compare
except ModuleNotFoundError as error:
    sys.exit(
        f"This example needs {error.name}. In the project's folder, run: pip install '.[examples]'"
    )

# Some 2,000 tokens of the Python language reference, which ships with Python.
DEFAULT_TEXT = " ".join((topics["objects"] + topics["naming"]).split())[:9500]
COMPARED_BUDGETS = [budget_mode(0.55, offload=False), budget_mode(0.3)]


def train(model, batches, steps, budget):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    budget.manage(model, optimizer)  # <-- Only if the limit is to cover the weights too.
    for step in range(steps):
        with budget:  # <-- The forward pass and the loss go inside the block.
            loss = language_loss(model, batches[step % len(batches)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1:>3}/{steps}  loss {loss.item():.3f}", flush=True)
    print()
    print(budget.report())
    print()


def tight_budget(model, batch):
    """A budget just above the least memory, which one trial step measures."""
    for parameter in model.parameters():
        parameter.detach().sum()  # Reads in the weights that are mapped from their file.
    loaded_bytes = psutil.Process().memory_info().rss
    print(f"The loaded model takes {loaded_bytes // MIB} MiB, with Python and torch")
    least = tse.MemoryBudget(0)
    least.manage(model)
    with least:
        loss = language_loss(model, batch)
    loss.backward()
    model.zero_grad()
    # AdamW keeps two numbers for each trainable one.
    optimizer_bytes = 2 * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    # The last term is for the code and the small objects that training has yet to bring in.
    limit = f"{(least.report().peak_bytes + optimizer_bytes) // MIB + 32}MiB"
    print(f"Using --memory {limit} for all of training", flush=True)
    return tse.MemoryBudget(limit)


def read_text(path):
    data = Path(path).read_bytes()
    return "\n".join(data.decode(json.detect_encoding(data)).splitlines())


def memory_budget(text):
    try:
        return tse.MemoryBudget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--memory",
        type=memory_budget,
        metavar="SIZE",
        help="the most that the process may hold, such as 1.5GiB (default: a tight limit)",
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--text", metavar="FILE", help="UTF-8 text to train on")
    parser.add_argument("--steps", type=positive, default=16)
    parser.add_argument("--length", type=positive, default=512, help="tokens in a step")
    options = parser.parse_args()
    try:
        text = DEFAULT_TEXT if options.text is None else read_text(options.text)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    silence_transformers()
    torch.manual_seed(0)
    name = options.model
    print(f"Loading {name}", flush=True)
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
        model = load_model(name)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        if name != DEFAULT_MODEL:
            parser.error(f"cannot load {name}: {cause}")
        print(f"Could not download it ({cause})\nUsing random weights of the same shape instead.")
        name, tokens = None, list(text.encode())
        model = load_model(name)

    length = min(options.length, len(tokens), getattr(model.config, "max_position_embeddings", 1e9))
    if length < 2:
        parser.error("the text and --length must each come to at least two tokens")
    batches = torch.tensor(tokens).unfold(0, length, length).unsqueeze(1)
    print(f"Training on {len(batches)} sequence(s) of {length} tokens", flush=True)
    model = with_lora(model)
    checkpoint_layers(model)  # It stays on. The budget decides which layers run again.
    train(model, batches, options.steps, options.memory or tight_budget(model, batches[0]))
    del model

    print(
        "Comparing the alternatives, each in a process of its own. Sizes are in MiB above the\n"
        "loaded model, and a budget's limit is a share of plain training's peak.",
        flush=True,
    )
    workload = functools.partial(lora_workload, name, batches[0].tolist())
    print(table(compare(workload, COMPARED_BUDGETS, rounds=2)))


if __name__ == "__main__":
    main()
