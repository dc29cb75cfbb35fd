"""Wrappers under torch.distributed. Run as a script, it tries each case on two forked ranks.

It prints, as JSON, each rank's traceback for each case, or null where the case passed.
"""

import copy
import datetime
import json
import multiprocessing
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from subclass.kinds import Mine, Rows, Scaled, linear_with


def coded(value, shift=0):
    codes = torch.full((4, 2), value, dtype=torch.int16).t()  # gloo has no int16.
    return Scaled(codes, torch.tensor(value / 2), shift, dtype=torch.float32)


def broadcast_gives_every_rank_the_roots_encoding(rank):
    for asynchronous in (False, True):
        w = coded(rank + 1)
        row = w[0]
        work = dist.broadcast(w, 1, async_op=asynchronous)
        if asynchronous:
            work.wait()
        assert (w.codes.tolist(), w.scale.item()) == ([[2] * 4] * 2, 1)
        assert row.tolist() == [2] * 4


def broadcast_refuses_on_every_rank_when_the_metadata_differs(rank):
    w = coded(rank + 1, shift=rank)
    with pytest.raises(RuntimeError, match="differ between the ranks"):
        dist.broadcast(w, 0)
    assert w.tolist() == coded(rank + 1, shift=rank).tolist()


def other_collectives_refuse_to_write_to_an_encoded_tensor(rank):
    plain = torch.ones(2, 4)
    for w in (coded(1), Rows.of(plain)):
        for collective in (
            dist.all_reduce,
            lambda w: dist.reduce(w, 0),
            lambda w: dist.recv(w, 1 - rank),
            lambda w: dist.broadcast(w[0], 0),
            lambda w: dist.all_gather([plain, w], w),
            lambda w: dist.all_to_all_single(w, plain),
            lambda w: dist.reduce_scatter(w, [plain, plain]),
            lambda w: dist.scatter(w, [plain, plain] if rank == 0 else None, 0),
            lambda w: torch.ops._c10d_functional.all_reduce_(w, "sum", "0"),
        ):
            with pytest.raises(NotImplementedError, match=r"result of decode\(\)"):
                collective(w)


def an_output_list_that_torch_hides_from_dispatch_is_written_by_copy(rank):
    values, encodes, read_only = torch.full((2, 4), 3.0), Rows.of(torch.ones(2, 4)), coded(1)
    dist.all_gather([encodes, torch.empty(2, 4)], values)
    assert encodes.tolist() == values.tolist()
    # The copy is refused on gloo's thread, from which torch may lose the error's text.
    with pytest.raises((SystemError, RuntimeError)):
        dist.all_gather([read_only, torch.empty(2, 4)], values)


def collectives_read_decoded_values_and_write_to_a_transparent_wrapper(rank):
    for wrap, own in ((torch.clone, coded(rank + 1)), (Mine, Mine(coded(rank + 1).decode()))):
        gathered = [wrap(torch.empty(2, 4)) for _ in range(2)]
        dist.all_gather(gathered, own)
        assert [t.tolist() for t in gathered] == [coded(1).tolist(), coded(2).tolist()]
    w = Mine(torch.full((2,), rank + 1.0))
    dist.all_reduce(w)
    assert w.tolist() == [3, 3]


def assert_ddp_trains_like_plain(rank, wrapped, **options):
    plain = copy.deepcopy(wrapped)
    for module in plain.modules():
        for name, p in module.named_parameters(recurse=False):
            values = p.unwrap() if hasattr(p, "unwrap") else p
            setattr(module, name, nn.Parameter(values.detach().clone(), p.requires_grad))
    for model in (plain, wrapped):
        ddp = DistributedDataParallel(model, **options)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
        for step in range(4):
            x = torch.full((3, 4), rank + step + 1.0)
            with ddp.no_sync():
                ddp(x).sin().sum().backward()
            ddp(-2 * x).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 1)
    for expected, actual in zip(plain.parameters(), wrapped.parameters(), strict=True):
        torch.testing.assert_close(torch.tensor(actual.tolist()), expected.detach())


def ddp_trains_a_transparent_weight(rank):
    for as_view in (False, True):
        torch.manual_seed(rank)
        model = nn.Sequential(linear_with(Mine(torch.randn(2, 4)), True), nn.Linear(2, 2))
        assert_ddp_trains_like_plain(rank, model, gradient_as_bucket_view=as_view)
        assert type(model[0].weight) is Mine


def ddp_trains_beside_a_frozen_encoded_weight(rank):
    for weight in (coded(1), Rows.of(torch.full((2, 4), rank + 1.0))):
        model = nn.Sequential(nn.Linear(4, 4), linear_with(weight))
        assert_ddp_trains_like_plain(rank, model)
        assert type(model[1].weight) is type(weight)


def ddp_refuses_a_weight_that_differs_and_cannot_be_encoded(rank):
    model = nn.Sequential(nn.Linear(4, 4), linear_with(coded(rank + 1)))
    if rank == 0:
        DistributedDataParallel(model)
    else:
        with pytest.raises(NotImplementedError, match=r"needs an encode\(\) method"):
            DistributedDataParallel(model)


def sharding_refuses_to_decode_a_weight(rank):
    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(NotImplementedError, match="fully_shard would replace this Scaled"):
        fully_shard(linear_with(coded(1).contiguous()), mesh=mesh)
    with pytest.raises(NotImplementedError, match="distribute_tensor would replace this Scaled"):
        distribute_tensor(coded(1), mesh, [Shard(0)])
    assert distribute_tensor(coded(rank + 1), mesh, [Replicate()]).to_local().tolist() == (
        coded(1).tolist()
    )


def ddp_trains_lora_on_the_int8_example(rank):
    from subclass.int8_models import TOKENS, example, small_model, with_lora

    torch.manual_seed(rank)
    model = small_model()
    example.quantize_matrices(model)
    ddp = DistributedDataParallel(with_lora(model))
    alone = copy.deepcopy(ddp.module)
    tokens = TOKENS[rank : rank + 1]
    ddp(tokens, labels=tokens).loss.backward()
    alone(TOKENS, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ddp, alone)))
    assert type(model.lm_head.weight) is example.Int8Weight


CASES = [
    broadcast_gives_every_rank_the_roots_encoding,
    broadcast_refuses_on_every_rank_when_the_metadata_differs,
    other_collectives_refuse_to_write_to_an_encoded_tensor,
    an_output_list_that_torch_hides_from_dispatch_is_written_by_copy,
    collectives_read_decoded_values_and_write_to_a_transparent_wrapper,
    ddp_trains_a_transparent_weight,
    ddp_trains_beside_a_frozen_encoded_weight,
    ddp_refuses_a_weight_that_differs_and_cannot_be_encoded,
    sharding_refuses_to_decode_a_weight,
    ddp_trains_lora_on_the_int8_example,
]


def run_rank(rank, store_file, results):
    timeout = datetime.timedelta(seconds=60)
    store = dist.FileStore(store_file, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    failures = {}
    for case in CASES:
        try:
            failures[case.__name__] = case(rank)
        except BaseException:  # pytest's own failures are no Exceptions.
            failures[case.__name__] = traceback.format_exc()
    results.put(failures)
    store.set(f"done {rank}", "")
    store.wait(["done 0", "done 1"])


if __name__ == "__main__":
    import subclass.int8_models  # noqa: F401 (imported once, for both ranks)

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    for rank in range(2):
        context.Process(target=run_rank, args=(rank, sys.argv[1], results), daemon=True).start()
    json.dump([results.get(timeout=200) for _ in range(2)], sys.stdout)
