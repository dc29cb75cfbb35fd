"""What comes back for each kind of saved tensor, and why some stay."""

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from torch.testing._internal.two_tensor import TwoTensor

import torch_storage_ext as tse
from offload_support import (
    assert_identical,
    assert_same_as_plain,
    leaf,
    offloader_for,
    round_trip,
)
from torch_storage_ext.testing import describe_aliasing

VIEWS = {
    "whole": lambda x: x,
    "gaps": lambda x: x[::3, 1::2],
    "offset": lambda x: x[37:, 5:],
    "transposed": lambda x: x.t(),
    "stride 0": lambda x: x[9].expand(7, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 10, 3),
    "scalar": lambda x: x[50, 50],
    "other dtype": lambda x: x.view(torch.int16)[3:, 1:],
    "conjugate": lambda x: x.view(torch.complex64).conj(),
    "negative": lambda x: x.view(torch.complex64).conj().imag,
    "channels last": lambda x: x.view(4, 5, 50, 60).permute(0, 3, 1, 2),
}


def layout(x):
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.is_conj(), x.is_neg()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_view_comes_back_with_its_layout(view, device, tmp_path):
    base = torch.randn(200, 300).to(device)
    offloader = offloader_for(device, tmp_path)
    (restored,) = round_trip(offloader, lambda: [view(base.clone())], device)
    assert offloader.stats.bytes_restored > 0
    assert layout(restored) == layout(view(base))
    assert_identical(restored.cpu(), view(base).cpu())


def test_views_of_one_storage_are_copied_once_with_all_the_bytes_around_them(device, tmp_path):
    def views():
        base = torch.arange(100_000.0).to(device)
        return base[1000:2000], base[1500:3000], base[1000:2000]

    offloader = offloader_for(device, tmp_path)
    first, second, _ = round_trip(offloader, views, device)
    assert offloader.stats.bytes_offloaded == offloader.stats.bytes_restored == 100_000 * 4
    assert_expected_inline(
        describe_aliasing(first=first, second=second),
        """\
storage 0, 400000 bytes
  first: float32[1000] strides (1) offset 1000
  second: float32[1500] strides (1) offset 1500
first shares memory with second
""",
    )
    assert_identical(second.as_strided([100_000], [1], 0).cpu(), torch.arange(100_000.0))


def test_subclass_with_only_a_torch_function_is_offloaded(tmp_path):
    class Tagged(torch.Tensor):
        pass

    offloader = offloader_for("cpu", tmp_path)
    (restored,) = round_trip(offloader, lambda: [torch.ones(99).as_subclass(Tagged)], "cpu")
    assert offloader.stats.bytes_restored == 99 * 4
    assert restored.tolist() == [1.0] * 99


@pytest.mark.filterwarnings("ignore:.*prototype.*")
def test_strided_nested_tensor_stays(tmp_path):
    x = torch.nested.nested_tensor([torch.ones(2), -torch.ones(3)], requires_grad=True)
    with offloader_for("cpu", tmp_path) as offloader:
        loss = x.relu().to_padded_tensor(0.0).sum()
    offloader.synchronize()
    loss.backward()
    assert list(offloader.stats.bytes_kept) == ["unsupported"]
    assert [part.tolist() for part in x.grad.unbind()] == [[1, 1], [0, 0, 0]]


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|Sparse invariant).*")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.eye(50).to_sparse(), "unsupported"),
        (lambda: torch.eye(50).to_sparse_csr(), "unsupported"),
        (lambda: torch.empty(50, device="meta"), "unsupported"),
        (lambda: torch.from_numpy(np.ones(50)), "not owned"),
        (lambda: torch.frombuffer(bytearray(50), dtype=torch.uint8), "not owned"),
        (lambda: torch.ones(50).share_memory_(), "not owned"),
        (lambda: torch.nn.Parameter(torch.ones(5, 10)).t(), "parameter"),
    ],
)
def test_tensor_that_cannot_move_stays_and_is_counted(make, reason, tmp_path):
    offloader = offloader_for("cpu", tmp_path)
    (restored,) = round_trip(offloader, lambda: [make()], "cpu")
    assert offloader.stats.bytes_offloaded == 0
    assert list(offloader.stats.bytes_kept) == [reason]
    assert offloader.stats.bytes_kept[reason] > 0
    assert repr(restored.detach()) == repr(make().detach())


def test_empty_tensor_comes_back(device, tmp_path):
    offloader = offloader_for(device, tmp_path)
    (restored,) = round_trip(offloader, lambda: [torch.ones(0, 3, device=device)], device)
    assert restored.shape == (0, 3)


def test_held_storage_object_keeps_the_data_in_place(device, tmp_path):
    held = []

    def make():
        tensor = torch.ones(64, device=device)
        held.append(tensor.untyped_storage())
        return [tensor]

    offloader = offloader_for(device, tmp_path)
    (restored,) = round_trip(offloader, make, device)
    assert restored.untyped_storage() is held[0]
    assert offloader.stats.bytes_kept == {"in use": 256}


def test_dlpack_export_keeps_its_data(tmp_path):
    exports = []

    def make():
        tensor = torch.arange(64_000.0)
        exports.append(np.from_dlpack(tensor))
        return [tensor]

    (restored,) = round_trip(offloader_for("cpu", tmp_path), make, "cpu")
    assert exports[0].tolist() == restored.tolist() == list(range(64_000))


def test_storage_that_is_freed_and_refilled_as_fsdp_does_stays(device, tmp_path):
    def run(context):
        weight, x = torch.full((64,), 3.0, device=device), leaf(device, 64)
        with context:
            loss = (x.sin() * weight[:]).sin().sum()
            weight.untyped_storage().resize_(0)
        context.synchronize()
        weight.untyped_storage().resize_(256)
        weight.data.fill_(5.0)
        loss.backward()
        return [x.grad]

    assert_same_as_plain(run, offloader_for(device, tmp_path))


def test_nested_wrappers_are_offloaded_through_their_inner_tensors(device, tmp_path):
    def pair(value):
        return TwoTensor(*(torch.full((64,), value + i, device=device) for i in (0.0, 1.0)))

    offloader = offloader_for(device, tmp_path)
    (restored,) = round_trip(offloader, lambda: [TwoTensor(pair(1), pair(3))], device)
    assert offloader.stats.bytes_restored == 4 * 256
    leaves = restored.a.a, restored.a.b, restored.b.a, restored.b.b
    assert [inner.cpu().unique().item() for inner in leaves] == [1, 2, 3, 4]


def test_wrapper_tensor_is_offloaded_through_its_inner_tensor(device, tmp_path):
    class Mine(tse.WrapperTensor):
        pass

    def run(context):
        x = leaf(device, 8, 8)
        with context:
            loss = (Mine(x) * 2).t()[1:].sin().cos().unwrap().sum()
        context.synchronize()
        loss.backward()
        return [x.grad]

    offloader = offloader_for(device, tmp_path)
    assert_same_as_plain(run, offloader)
    assert offloader.stats.bytes_restored == (64 + 56) * 4


def test_wrapper_tensor_comes_back_as_an_alias_of_its_views(device, tmp_path):
    import torch._inductor.cudagraph_trees  # Makes the engine look at weak references.

    offloader = offloader_for(device, tmp_path)
    (restored,) = round_trip(
        offloader, lambda: [tse.WrapperTensor(torch.ones(64, device=device))], device
    )
    assert offloader.stats.bytes_restored == 256
    assert restored.untyped_storage() is restored[1:].untyped_storage()


def test_in_place_edit_of_an_offloaded_wrapper_raises(device, tmp_path):
    x = TwoTensor(torch.ones(64, device=device), torch.ones(64, device=device)).requires_grad_()
    with offloader_for(device, tmp_path) as offloader:
        loss = x.exp().add_(1).sum()
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded > 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_jagged_tensors_are_offloaded(device, tmp_path):
    def run(context):
        values, offsets = leaf(device, 30, 16), torch.tensor([0, 7, 30]).to(device)
        with context:
            jagged = torch.nested.nested_tensor_from_jagged(values * 2, offsets)
            loss = (jagged.sin() * jagged.cos()).values().sum()
        del jagged, offsets
        context.synchronize()
        loss.backward()
        return [values.grad]

    offloader = offloader_for(device, tmp_path)
    assert_same_as_plain(run, offloader)
    assert offloader.stats.bytes_restored == 4 * 30 * 16 * 4  # The input and three results.


def test_output_that_inductors_cuda_graphs_watch_stays(device, tmp_path):
    from torch._inductor.cudagraph_trees import StorageWeakRefWrapper

    watched = []

    def make():
        output, other = torch.ones(64, device=device), torch.ones(64, device=device)
        watched.append(StorageWeakRefWrapper(output))
        return [output, other]

    offloader = offloader_for(device, tmp_path)
    restored = round_trip(offloader, make, device)
    assert not watched[0].ref.expired()
    assert restored[0].cpu().tolist() == [1.0] * 64
    assert offloader.stats.bytes_kept == {"not owned": 256}
    assert offloader.stats.bytes_offloaded == 256
