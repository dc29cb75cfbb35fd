"""Two ranks with different sizes and numbers of chunks, each compared with its own unchunked steps.

python test/integrations/chunked_ranks.py FOLDER
"""

import contextlib
import datetime
import functools
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from integrations.language_models import LogitsWatch, assert_close, both, make_batch, make_model
from torch_storage_ext.integrations._loss.block import chunking
from torch_storage_ext.integrations.transformers import chunked_mlp


def ddp(**settings):
    return DistributedDataParallel(make_model("gemma2"), **settings)


def fsdp(units, *, is_tied=False, trains_head=True, **settings):
    """`units` names the modules that are sharded apart from the layers and the root."""
    model = make_model("gemma2", tie_word_embeddings=is_tied)
    if is_tied:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.lm_head.requires_grad_(trains_head)
    shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), **settings)
    shard(model.model.layers[0])
    if units:
        shard([model.get_submodule(name) for name in units])
    shard(model)
    return model


TAIL = ["model.norm", "lm_head"]  # This is how accelerate shards.
SETUPS = {
    "ddp": ddp,
    "ddp that finds unused parameters": functools.partial(ddp, find_unused_parameters=True),
    "ddp with a static graph": functools.partial(ddp, static_graph=True),
}
if torch.__version__ >= "2.7":  # Before that, FSDP2 needs an accelerator.
    SETUPS |= {
        "fsdp": lambda: fsdp([], is_tied=True, reshard_after_forward=True),
        "fsdp that frees the head": lambda: fsdp(["lm_head"]),
        "fsdp that frees a frozen head": lambda: fsdp(TAIL, trains_head=False),
        "fsdp with a tail": lambda: fsdp(TAIL, reshard_after_forward=False),
        "fsdp with a tied tail": lambda: fsdp([*TAIL, "model.embed_tokens"], is_tied=True),
        "fsdp in mixed precision": lambda: fsdp(
            TAIL, mp_policy=MixedPrecisionPolicy(torch.float64, output_dtype=torch.float64)
        ),
    }


def train(model, block, rank):
    """Only rank 0 reads the logits, and only in the last step."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), {}
    for number in range(3):
        optimizer.zero_grad()
        with block(model):
            output = model(**make_batch(length=25 + 8 * rank, seed=number + 10 * rank))
        output.loss.backward()
        optimizer.step()
        results[f"loss {number}"] = output.loss.detach()
    for name, parameter in model.named_parameters():
        gradient = parameter.grad
        results[name] = gradient.to_local() if isinstance(gradient, DTensor) else gradient
    return results, output.logits


def main(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank
    )
    chunk_tokens = [2, 11][rank]
    for name, make in SETUPS.items():
        plain, plain_logits = train(make(), contextlib.nullcontext, rank)
        model = make()
        with LogitsWatch() as watch:
            chunked, logits = train(
                model, lambda each: both(chunking(each, chunk_tokens), chunked_mlp(each)), rank
            )
        assert watch.most_tokens == chunk_tokens, (name, watch.most_tokens)
        if rank == 0:
            plain["logits"], chunked["logits"] = plain_logits.detach(), logits.detach() + 0
        assert_close(chunked, plain, 1e-4)
        print(f"rank {rank}: {name}: same", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    make_model("gemma2")  # The ranks are forks, so this imports for both.
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="fork")
