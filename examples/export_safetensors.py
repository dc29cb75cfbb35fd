"""Exports a Hugging Face model to safetensors in another dtype, and loads it back.

    python examples/export_safetensors.py OUTPUT_DIR [--model NAME] [--dtype float16]

Each weight is cast as it is needed and freed once its shard is written, so the export takes about
one shard of extra memory. The allocator reuses freed addresses, so a writer that compared addresses
would mistake new weights for ones that it has written. This one compares StorageContext keys.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import torch_storage_ext as tse

INDEX_FILE = "model.safetensors.index.json"
MIB = 2**20


def view_key(storage_key, tensor):
    """Equal for two tensors that show the same elements of one storage."""
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def cast_weights(state, dtype):
    """Yields each name with a cast copy of its weight. Tied weights get the same copy."""
    tied = {name for group in tse.alias_groups(state) for name in group}
    tied_copies = {}
    for name, weight in state.items():
        key = view_key(tse.storage_id, weight)
        copy = tied_copies.get(key)
        if copy is None:
            target = dtype if weight.is_floating_point() else weight.dtype
            copy = weight.to(target, copy=True, memory_format=torch.contiguous_format)
        if name in tied:
            tied_copies[key] = copy
        yield name, copy


def save(weights, directory, storage_key, shard_bytes=64 * MIB):
    """Writes each distinct weight of a stream once. Returns {tied name: name that was written}."""
    directory.mkdir(parents=True, exist_ok=True)
    first_names, aliases, files, shard = {}, {}, {}, {}

    def write_shard():
        file = f"model-{len(set(files.values())):05}.safetensors"
        save_file(shard, directory / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, weight in weights:
        first_name = first_names.setdefault(view_key(storage_key, weight), name)
        if first_name != name:
            aliases[name] = first_name
            continue
        shard[name] = weight
        if sum(tensor.nbytes for tensor in shard.values()) >= shard_bytes:
            write_shard()
    if shard:
        write_shard()
    index = {"metadata": {"aliases": aliases}, "weight_map": files}
    (directory / INDEX_FILE).write_text(json.dumps(index, indent=2))
    return aliases


def load(directory):
    """The state dict that `save` wrote, with its ties."""
    index = json.loads((directory / INDEX_FILE).read_text())
    state = {}
    for file in sorted(set(index["weight_map"].values())):
        state |= load_file(directory / file)
    return state | {name: state[first] for name, first in index["metadata"]["aliases"].items()}


def wrong_weights(state, loaded):
    return [name for name, w in state.items() if not w.to(loaded[name].dtype).equal(loaded[name])]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    args = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(args.model)
    state = model.state_dict()
    dtype = getattr(torch, args.dtype)
    aliases = save(cast_weights(state, dtype), args.directory, tse.StorageContext().key)
    model.config.dtype = dtype
    model.config.save_pretrained(args.directory)
    print(f"wrote {len(state) - len(aliases)} of {len(state)} weights to {args.directory}")
    for name, first_name in aliases.items():
        print(f"{name} is tied to {first_name}")

    if wrong := wrong_weights(state, load(args.directory)):
        raise SystemExit(f"these came back different: {', '.join(wrong)}")
    print("all weights came back equal")


if __name__ == "__main__":
    main()
