"""The native `Weight`: whatever moves, every reader and writer gets what plain torch gives."""

import contextlib
import errno
import gc
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import warnings

import pytest
import torch

import sim_device
import torch_storage_ext as tse
from budget_support import needs_replay as needs_write_barrier
from offload_support import MIB, assert_identical, spill_files
from sim_device.opaque import launch
from torch_storage_ext import _C
from weights.models import Model, budget_of, resident_bytes, step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU's homes need Linux")


def managed(*tensors, directory=None, private_files=()):
    if tensors[0].is_cpu:
        with tempfile.TemporaryFile(dir=directory) as file:
            homes = _C.file_homes(file.fileno(), list(private_files))
    else:
        homes = _C.PinnedHomes(tensors[0].device, [tensor.nbytes for tensor in tensors])
    return [homes.manage(tensor, "weight") for tensor in tensors]


def send_home(weight):
    weight.start_leaving().finish()
    assert weight.place() == "at home"


def add_one(tensor):
    tensor.add_(1)


def copy_kernel(source, result):
    result.copy_(source)


def opaque_read(tensor):
    result = torch.empty_like(tensor)
    launch(copy_kernel, reads=[tensor], writes=[result])
    return result


READS = [torch.clone, lambda w: w.to("cpu", copy=True), lambda w: w[3:].sum(0), opaque_read]
WRITES = [
    add_one,
    lambda w: w.data[5].neg_(),
    lambda w: w.copy_(torch.rand(w.shape)),
    lambda w: torch._foreach_mul_([w], 0.5),
    lambda w: launch(add_one, updates=[w]),
]


def random_program(seed, device, moves):
    """It orders its streams as plain torch needs: only around a write."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    tensors = [torch.randn(16 * (1 + index), 256).to(device) for index in range(3)]
    weights, departures, seen, places = managed(*tensors), {}, [], set()
    streams = [] if device == "cpu" else [torch.accelerator.current_stream(), torch.Stream()]

    def join():
        for stream in streams:
            for other in streams:
                stream.wait_stream(other)

    join()
    for _ in range(150):
        index, action = choose.randrange(3), choose.randrange(11)
        tensor, weight = tensors[index], weights[index]
        read, write, on_side = choose.choice(READS), choose.choice(WRITES), choose.random() < 0.3
        # Of a kernel that torch cannot see, only the first after a move shows its stream.
        is_seen = read is not opaque_read and write is not WRITES[-1]
        with streams[on_side and is_seen] if streams else contextlib.nullcontext():
            if action < 2:
                seen.append(read(tensor))
            elif action == 2:
                join()
                write(tensor)
                join()
            elif not moves:
                pass
            elif action < 5:
                departures[index] = weight.start_leaving()
            elif action < 7 and index in departures:
                departures[index].finish()
            elif action == 7:
                departures.pop(index, None)
                if read in READS[:2]:
                    weight.drop()
            elif action < 10:
                weight.prefetch()
            else:
                weight.prepare_use()
        places.add(weight.place())
    join()
    versions = [tensor._version for tensor in tensors]
    del weights, weight, departures
    return [each.cpu() for each in seen + tensors], versions, places


def test_random_moves_reads_and_writes_give_what_plain_torch_gives(device):
    visited = set()
    for seed in range(20):
        expected, versions, _ = random_program(seed, device, moves=False)
        actual, versions_with_moves, places = random_program(seed, device, moves=True)
        assert_identical(actual, expected)
        assert versions_with_moves == versions
        visited |= places
    if device == "cpu":
        assert visited == {"on device", "cached", "at home", "arriving"}
    else:
        assert len(visited) == (5 if torch.__version__ >= "2.13" else 2)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_move_is_no_write_to_the_regions_and_recipes_that_watch_a_weight(device, checkpoints):
    def run(moves):
        model = Model(checkpoints=checkpoints).to(device)
        budget = budget_of(None) if checkpoints else tse.MemoryBudget(0, offload=False, min_bytes=0)
        weights = managed(*(layer.mixer for layer in model.layers))

        def move(*_):
            for weight in weights * moves:
                send_home(weight)
                weight.prefetch()
                weight.prepare_use()

        model.layers[2].register_forward_pre_hook(move)
        model.head.register_forward_pre_hook(move)
        return [step(model, budget) for _ in range(2)], budget.stats.bytes_recomputed

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "MemoryBudget could not keep")
        assert_identical(run(moves=True), run(moves=False))


@pytest.mark.sim
@needs_write_barrier
def test_a_kernel_that_torch_cannot_see_can_have_its_weight_brought_in():
    tensor, places = torch.ones(1024, device="sim"), []
    (weight,) = managed(tensor)
    send_home(weight)
    for _ in range(2):
        weight.watch_address(lambda taken: places.append(taken.place()) or taken.prefetch())
        launch(add_one, updates=[tensor])
    assert [*places, weight.place()] == ["at home", "on device", "on device"]
    send_home(weight)
    assert tensor.cpu().eq(3).all()


def test_a_weight_outlives_its_manager_and_the_next_finds_its_home(device):
    tensor = torch.randn(64, 256).to(device)
    expected = tensor.cpu().clone()
    send_home(*managed(tensor))
    assert _C.Weight.of(tensor) is None
    tensor.mul_(2)
    (weight,) = managed(tensor)
    assert weight.place() == "at home"
    weight.prefetch()
    weight.prepare_use()
    assert_identical(tensor.cpu(), expected * 2)


@pytest.mark.parametrize("moves", [0, 1, 2, 3])
def test_a_resized_storage_keeps_its_bytes_and_is_no_longer_managed(device, moves):
    tensor = torch.randn(64, 256).to(device)
    expected = tensor.cpu().clone()
    (weight,) = managed(tensor)
    for move in [lambda: send_home(weight), weight.prefetch, weight.prepare_use][:moves]:
        move()
    tensor.resize_(128, 256)
    assert not weight.is_alive()
    weight.start_leaving().finish()
    weight.prefetch()
    weight.prepare_use()
    assert_identical(tensor[:64].cpu(), expected)


def test_a_lazy_clone_of_a_weight_at_home_is_a_copy(device):
    tensor = torch.randn(64, 256).to(device)
    expected = tensor.cpu().clone()
    (weight,) = managed(tensor)
    send_home(weight)
    clone = torch._lazy_clone(tensor)
    tensor.zero_()
    assert_identical(clone.cpu(), expected)


def test_leaving_frees_the_cpus_pages_and_keeps_the_address(tmp_path):
    tensor = torch.randn(4 * MIB)
    array, absent = tensor.numpy(), _C.absent_weight_bytes()
    (weight,) = managed(tensor, directory=tmp_path)
    before = resident_bytes()
    send_home(weight)
    assert before - resident_bytes() > 15 * MIB < _C.absent_weight_bytes() - absent
    array[:] = 3
    weight.drop()
    assert before - resident_bytes() > 15 * MIB
    weight.prepare_use()
    assert (weight.place(), _C.absent_weight_bytes()) == ("cached", absent)
    assert tensor.eq(3).all()
    del tensor, array
    assert not weight.is_alive()
    assert spill_files(tmp_path) == []


def test_a_privately_mapped_file_can_be_managed_and_is_never_written(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(MIB))
    whole = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=MIB)
    tensor, twin = (torch.empty(0, dtype=torch.uint8).set_(whole[24:-8]) for _ in range(2))
    assert managed(tensor) == [None]
    tensor[5000:9000] = 1
    mapped = (whole.data_ptr(), whole.data_ptr() + MIB)
    weight, other = managed(tensor, twin, private_files=[mapped])
    send_home(weight)
    other.start_leaving().finish()
    tensor[9000:20000] = 1
    weight.drop()
    del tensor
    assert twin.sum() == 15000
    assert path.read_bytes() == bytes(MIB)


def test_memory_that_others_own_is_not_managed():
    shared = torch.zeros(MIB).share_memory_()
    assert managed(shared, torch.from_numpy(shared.numpy().copy())) == [None, None]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_childs_writes_stay_its_own():
    tensor = torch.ones(16384)
    send_home(*(weights := managed(tensor)))
    if (child := os.fork()) == 0:
        try:
            tensor.numpy()[:] += 1
            weights[0].drop()
            send_home(*managed(tensor))
            os._exit(int(tensor.numpy().sum() != 2 * 16384))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert tensor.eq(1).all()


def test_a_full_disk_is_an_error_that_loses_nothing():
    tensor = torch.ones(MIB)
    (weight,) = managed(tensor)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write the file for weights") as error:
            weight.start_leaving()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (error.value.errno, weight.place()) == (errno.EFBIG, "on device")
    send_home(weight)
    assert tensor.eq(1).all()


LLAMA_LAYER_KIB = [32, 8, 8, 32, 112, 112, 112]


@pytest.mark.parametrize(
    "kib",
    [LLAMA_LAYER_KIB * 32 + [1002] * 2, [25, 4, 4, 25, 130, 130, 130] * 28 + [1039] * 2, [9] * 64],
)
def test_homes_pin_little_more_than_the_weights(kib):
    for scale in (1 << 10, 1 << 20):
        sizes = [size * scale for size in kib]
        assert sum(sizes) <= _C.PinnedHomes(torch.device("cpu"), sizes).planned_bytes
        assert _C.PinnedHomes(torch.device("cpu"), sizes).planned_bytes <= 1.1 * sum(sizes)


@pytest.mark.sim
def test_homes_are_pinned_when_needed_and_unpinned_with_their_storages():
    tensors = [torch.ones(size << 8, device="sim") for size in LLAMA_LAYER_KIB * 4]
    weights = managed(*tensors)
    assert sim_device.counters().pinned_bytes == 0
    for weight in weights:
        send_home(weight)
    assert torch.accelerator.memory_allocated() == 0
    assert sim_device.counters().pinned_bytes <= 1.1 * sum(tensor.nbytes for tensor in tensors)
    tensors.clear()
    assert sim_device.counters().pinned_bytes == 0


@pytest.mark.sim
@needs_write_barrier
def test_copies_in_and_out_overlap_and_only_what_was_written_goes_home_again():
    tensors = [torch.ones(MIB, device="sim") for _ in range(2)]
    coming, going = weights = managed(*tensors)
    for weight in weights:
        send_home(weight)
    going.prefetch()
    tensors[1].add_(1)
    assert going.place() == "on device"
    torch.accelerator.synchronize()
    coming.prefetch()  # The allocator now has a block to spare.
    coming.drop()
    torch.accelerator.synchronize()
    sim_device.reset_counters()
    began = sim_device.now()
    departure = going.start_leaving()
    coming.prefetch()
    coming.prepare_use()
    departure.finish()
    assert tensors[0].sum().device.type == "sim"
    send_home(coming)
    assert sim_device.counters()[:3] == (4 * MIB, 4 * MIB, 0)
    torch.accelerator.synchronize()
    assert sim_device.now() - began < 1.5 * 4 * MIB / sim_device.Rates().link_bytes_per_second


@pytest.mark.sim
@needs_write_barrier
def test_a_weight_does_not_move_under_another_threads_op():
    tensor = torch.ones(1024, device="sim")
    (weight,) = managed(tensor)
    send_home(weight)
    weight.prefetch()
    weight.prepare_use()

    class MovesMeanwhile(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            thread = threading.Thread(target=weight.drop)
            thread.start()
            thread.join()
            return x.clone()

    MovesMeanwhile.apply(tensor)
    assert weight.place() == "cached"
    weight.drop()
    assert weight.place() == "at home"


@pytest.mark.sim
def test_failing_to_pin_or_to_allocate_changes_nothing():
    tensor = torch.ones(MIB, device="sim")
    (weight,) = managed(tensor)
    with sim_device.failing_pinning(), pytest.raises(RuntimeError, match="failed to pin"):
        weight.start_leaving()
    assert weight.place() == "on device"
    send_home(weight)
    gc.collect()
    sim_device.empty_caches()
    with sim_device.capacity(MIB), pytest.raises(torch.OutOfMemoryError):
        weight.prefetch()
    assert weight.place() == "at home"
    assert tensor.cpu().eq(1).all()
