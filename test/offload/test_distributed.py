"""Several ranks, and the tensor subclasses of distributed and quantized training."""

import re
import socket

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from budget_support import REPLAYS_OPS
from offload_support import assert_identical, assert_same_as_plain, leaf, offloader_for, round_trip
from support import ROOT, run_python


def test_ddp_and_fsdp2_ranks_share_a_directory_and_copy_no_parameter(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    process = run_python(
        *f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}".split(),
        *("--master-addr", "127.0.0.1", ROOT / "examples" / "distributed.py"),
        *("--directory", tmp_path),
        env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
    )
    reports = {
        (rank, kind, context): tuple(map(int, counts))
        for rank, kind, context, *counts in re.findall(
            r"^rank (\d) (\w+) (.+): gradients identical, "
            r"offloaded (\d+) and recomputed (\d+) of (\d+)",
            process.stdout,
            re.MULTILINE,
        )
    }
    for rank in "01":
        for kind in ("ddp", "fsdp2") if torch.__version__ >= "2.7" else ("ddp",):
            offloaded, recomputed, total = reports[rank, kind, "offloader"]
            assert (offloaded, recomputed) == (total, 0)
            offloaded, recomputed, _ = reports[rank, kind, "budget"]
            if not REPLAYS_OPS:
                assert (offloaded, recomputed) == (total, 0)
                continue
            assert 0 < offloaded < total
            assert recomputed > 0
            offloaded, with_products, _ = reports[rank, kind, "budget without offloading"]
            assert offloaded == 0
            assert with_products > recomputed


@pytest.fixture
def mesh(device):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


def test_dtensor_is_offloaded_through_its_local_tensor(mesh, device, tmp_path):
    def run(context):
        x = leaf(device, 16, 16)
        with context:
            loss = DTensor.from_local(x * 2, mesh, [Shard(0)]).sin().cos().to_local().sum()
        context.synchronize()
        loss.backward()
        return [x.grad]

    offloader = offloader_for(device, tmp_path)
    assert_same_as_plain(run, offloader)
    assert offloader.stats.bytes_restored == 2 * 16 * 16 * 4


def test_torchao_nf4_is_offloaded_through_its_inner_tensors(device, tmp_path):
    to_nf4 = import_to_nf4()

    weight = torch.randn(128, 128).to(device)
    offloader = offloader_for(device, tmp_path)
    (restored,) = round_trip(offloader, lambda: [to_nf4(weight)], device)
    assert offloader.stats.bytes_restored >= 128 * 128 // 2
    expected = to_nf4(weight).get_original_weight()
    assert_identical(restored.get_original_weight().cpu(), expected.cpu())


def import_to_nf4():
    try:
        from torchao.quantization import to_nf4
    except ImportError:  # Its place in the torchao releases that go with older torches.
        from torchao.dtypes import to_nf4
    return to_nf4
