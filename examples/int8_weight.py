"""Stores a language model's weights as int8 codes with one scale per row.

    python examples/int8_weight.py [--model NAME] [--prompt TEXT] [--save DIRECTORY]

The model's code is untouched: it sees float weights. This saves memory and not time, since a weight
is decoded each time it is used.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_storage_ext as tse

aten = torch.ops.aten
MIB = 2**20
METADATA_FILE = "wrappers.json"


class Int8Weight(tse.WrapperTensor):
    inner_names = ("codes", "scales")
    metadata_names = ("scaled_dim",)  # The dimension with one scale per index.

    @classmethod
    def quantize(cls, weight, scaled_dim=0):
        largest = weight.abs().amax(1 - scaled_dim, keepdim=True)
        scales = largest.clamp(min=torch.finfo(weight.dtype).tiny) / 127
        codes = (weight / scales).round().clamp(-127, 127).to(torch.int8)
        return cls(codes, scales.flatten(), scaled_dim, dtype=weight.dtype)

    def decode(self):
        return self.codes * self.scales.unsqueeze(1 - self.scaled_dim)

    def encode(self, values):
        """Lets the weight be written to: by a float checkpoint, or by merging LoRA."""
        return self.quantize(values, self.scaled_dim)


# Any op works without an override, by decoding the whole weight. These two overrides avoid that.


@Int8Weight.implements(aten.embedding.default)
def decode_only_the_rows_in_use(func, weight, indices, *options):
    if weight.scaled_dim != 0:
        return NotImplemented
    return func(weight.codes, indices) * weight.scales[indices].unsqueeze(-1)


@Int8Weight.implements(aten.t.default)
def transpose_the_codes(func, weight):
    return Int8Weight(weight.codes.t(), weight.scales, 1 - weight.scaled_dim, dtype=weight.dtype)


def quantize_matrices(model):
    """Replaces each 2-D parameter. Tied weights stay tied."""
    replacements = {
        weight: nn.Parameter(Int8Weight.quantize(weight.detach()), requires_grad=False)
        for weight in model.parameters()
        if weight.dim() == 2
    }
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, replacements.get(weight, weight))


def save(model, directory):
    tensors, metadata = tse.flatten_state_dict(model.state_dict())
    model.save_pretrained(
        directory,
        state_dict=tensors,
        save_original_format=False,  # The metadata refers to the tensors by their names.
        variant="flat",  # Then from_pretrained(directory) raises, and makes up no weights.
    )
    (directory / METADATA_FILE).write_text(json.dumps(metadata))


def load(directory):
    tensors = {}
    for shard in directory.glob("*.safetensors"):
        tensors |= load_file(shard)
    metadata = json.loads((directory / METADATA_FILE).read_text())
    state = tse.unflatten_state_dict(tensors, metadata, [Int8Weight])
    config = transformers.AutoConfig.from_pretrained(directory)
    model_class = getattr(transformers, config.architectures[0])
    return model_class.from_pretrained(None, config=config, state_dict=state).requires_grad_(False)


def weight_bytes(model):
    return sum(
        weight.codes.nbytes + weight.scales.nbytes if type(weight) is Int8Weight else weight.nbytes
        for weight in model.parameters()
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Water freezes at zero degrees and boils at")
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--save", type=Path, help="save the int8 model here, and load it again")
    options = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).float()
    prompt = tokenizer(options.prompt, return_tensors="pt")

    @torch.inference_mode()
    def report(name):
        loss = model(**prompt, labels=prompt.input_ids).loss
        tokens = model.generate(
            **prompt,
            max_new_tokens=options.new_tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        text = tokenizer.decode(tokens[0])
        print(f"{name:8}{weight_bytes(model) / MIB:5.0f} MiB  loss {loss:.3f}  {text!r}")

    report("float32")
    quantize_matrices(model)
    report("int8")
    if options.save:
        save(model, options.save)
        model = load(options.save)
        report("loaded")


if __name__ == "__main__":
    main()
