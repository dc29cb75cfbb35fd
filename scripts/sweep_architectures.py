"""Trains a tiny model of each of transformers' language architectures, with and without chunks.

    python scripts/sweep_architectures.py [--chunks mlp|loss] [KIND ...]

Each is right up to rounding, is left as it is or refused with a reason, or is wrong. Only the last
makes the command fail. An architecture whose tiny model does not train without us is listed apart.
"""

import argparse
import collections
import contextlib
import re
import sys
import warnings
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from torch_storage_ext.integrations._mlp import block as mlp_block
from torch_storage_ext.integrations.transformers import chunked_loss, chunked_mlp

BLOCKS = {"mlp": chunked_mlp, "loss": chunked_loss}
TASKS = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM"),
    **dict.fromkeys(
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "AutoModelForSeq2SeqLM"
    ),
}
WORDS, WIDTH, BATCH, LENGTH = 101, 16, 2, 96
MOST_PARAMETERS = 5_000_000
TOLERANCE = 1e-3
# The first pattern that matches the whole name of a setting gives its tiny value.
SIZES = {
    r".*vocab_size.*": WORDS,
    r".*(token_id|token_index)": 1,
    r"num_kv_shared_layers": 0,
    r"(.*_)?(layers|n_layer)|num_blocks": 2,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 4,
    r"(mamba_)?n_groups|indexer_kv_heads": 1,
    r".*d_head": 8,
    r".*heads?|num_key_value_groups": 2,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|n_shared_experts": 1,
    r".*(experts_per_tok|top_?k|selected_experts).*|moe_k": 2,
    r"(num|n)_.*experts?|.*num_experts|.*_expert_num": 4,
    r"rotary_dim|qk_(no|ro)pe_head_dim": 4,
    r".*head_(dim|size)|d_kv|kv_channels|.*_rank|.*(d_state|state_size)|.*chunk_size": 8,
    r".*(intermediate|ffn|d_ff|inner|mlp_dim|dff).*(?<!layer)(?<!step)": 32,
    r".*(hidden_size|embed_dim|embedding_(size|dim)|emb_dim).*|d_model|n_embd|dim|lru_width": WIDTH,
}
# These are None by default, and some models then fail.
UNSET = {
    "head_dim",
    "pad_token_id",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
}
# What the patterns cannot tell.
SETTINGS = {"output_router_logits": True, "is_decoder": True, "use_cache": False}


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def tiny(config):
    """Settings for a configuration's class, with those of the configurations inside it."""
    settings, depth = {}, getattr(config, "num_hidden_layers", 0)
    for name, value in vars(config).items():
        size = next((size for key, size in SIZES.items() if re.fullmatch(key, name)), None)
        is_size = name in UNSET if value is None else type(value) is int and value > 0
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = type(value)(**tiny(value))
        elif name in SETTINGS and not (name == "is_decoder" and config.is_encoder_decoder):
            settings[name] = SETTINGS[name]
        elif re.search("dropout|pdrop|jitter|layerdrop|drop_path", name) and type(value) is float:
            settings[name] = 0.0  # Chunks draw other masks.
        elif size is not None and is_size:
            settings[name] = size
        elif isinstance(value, list | tuple) and value and len(value) == depth:
            settings[name] = [value[0], next((e for e in value if e != value[0]), value[0])]
    return settings


def make_model(kind):
    config_class = type(transformers.AutoConfig.for_model(kind))
    task, failure = getattr(transformers, TASKS[kind]), None
    settings = tiny(config_class())
    if "Seq2Seq" in TASKS[kind]:
        settings["decoder_start_token_id"] = 1
    # Some configurations derive their lists or their head's size, or need all their layers.
    omissions = [(), (list,), ("head_dim",), (list, "head_dim"), ("output_router_logits",)]
    for dropped in [*omissions, (list, "num_hidden_layers")]:
        kept = {k: v for k, v in settings.items() if k not in dropped and type(v) not in dropped}
        try:
            config = config_class(**kept)
            with torch.device("meta"):
                if task.from_config(config).num_parameters() > MOST_PARAMETERS:
                    raise MemoryError("it is not tiny")
            torch.manual_seed(0)
            model = task.from_config(config).float().train()
            with torch.no_grad():  # A weight of zero would hide a wrong gradient.
                for each in model.parameters():
                    each += 0.1 * torch.randn_like(each)
            return model, step(model, contextlib.nullcontext)
        except Exception as error:
            failure = failure or error
    raise failure


def step(model, block):
    torch.manual_seed(1)
    model.zero_grad()
    tokens = torch.randint(3, WORDS, (BATCH, LENGTH))
    buffers = [(each, each.clone()) for each in model.buffers()]
    with block(model):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    results = {
        "loss": loss.detach(),
        **{name: each.clone() for name, each in model.named_buffers()},
    }
    for buffer, before in buffers:
        buffer.copy_(before)
    if not loss.isfinite():
        raise ArithmeticError("its loss is not finite")
    return results | {name: each.grad for name, each in model.named_parameters()}


def first_difference(actual, expected):
    floor = 1e-4 * max(each.abs().max() for name, each in expected.items() if name == "loss")
    for name, wanted in expected.items():
        if (wanted is None) != (actual[name] is None):
            return name
        if wanted is not None and wanted.numel():
            wanted, got = wanted.double().nan_to_num(), actual[name].double().nan_to_num()
            if (got - wanted).abs().max() > TOLERANCE * max(wanted.abs().max(), floor):
                return name
    return None


@contextlib.contextmanager
def counting_chunked_calls():
    calls, run = [], mlp_block.run_in_chunks
    mlp_block.run_in_chunks = lambda module, *args: calls.append(module) or run(module, *args)
    try:
        yield calls
    finally:
        mlp_block.run_in_chunks = run


def check(kind, chunks="mlp"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model, plain = make_model(kind)
        except Exception as error:
            return Outcome(
                "no tiny model", " ".join(f"{type(error).__name__}: {error}".split())[:250]
            )
        try:
            with counting_chunked_calls() as calls:
                chunked = step(model, BLOCKS[chunks])
        except Exception as error:
            is_refusal = "cannot be chunked" in str(error)
            return Outcome("refused" if is_refusal else "WRONG", str(error))
    if name := first_difference(chunked, plain):
        return Outcome("WRONG", f"{name} differs")
    reasons = " ".join(sorted({str(e.message) for e in caught if "chunked" in str(e.message)}))
    if chunks == "mlp" and not calls:
        return Outcome("left as it is", reasons) if reasons else Outcome("one chunk")
    return Outcome("right, but partly left" if reasons else "right", reasons)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="such as llama; all by default")
    parser.add_argument("--chunks", choices=BLOCKS, default="mlp")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(TASKS):
        parser.error(f"transformers has no language model of kind {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for kind in options.kinds or sorted(TASKS):
        outcome = check(kind, options.chunks)
        counts[outcome.verdict] += 1
        print(f"{kind}: {outcome.verdict}. {outcome.detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts.most_common())}")
    sys.exit("WRONG" in counts)


if __name__ == "__main__":
    main()
