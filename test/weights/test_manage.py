"""`MemoryBudget.manage` for a model's weights. The oracle is the same model with no budget."""

import copy
import io
import pickle
import socket
import sys
import weakref

import bitsandbytes
import pytest
import safetensors.torch
import torch
from torch import nn

import sim_device
import torch_storage_ext as tse
from offload_support import MIB, assert_identical, no_cycle_collector, spill_files
from sim_device import graphs
from sim_device.packed import PackedLinear
from support import ROOT, run_python
from torch_storage_ext import _C
from torch_storage_ext.offload._weights import placing, refusals
from weights.models import (
    WEIGHT_BYTES,
    WIDTH,
    Model,
    budget_of,
    ignores_misses,
    is_away,
    names_away,
    resident_bytes,
    step,
    tokens_for,
    values,
)

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the CPU's homes need Linux"),
    ignores_misses,
]
FROZEN = 4 * 3 + 3  # The tied weight has two names.


@pytest.mark.parametrize("checkpoints", [False, True])
def test_training_is_bit_identical_and_the_parameters_stay_the_same(device, checkpoints):
    plain, model = (Model(checkpoints=checkpoints).to(device) for _ in range(2))
    parameters, budget = list(model.parameters()), budget_of()
    assert budget.manage(model) is model
    assert len(names_away(model)) == FROZEN
    for seed in range(3):
        assert_identical(step(model, budget, seed), step(plain, seed=seed))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert {(p.device.type, p._version) for p in model.parameters()} == {
        (p.device.type, p._version) for p in plain.parameters()
    }


def test_nothing_moves_if_everything_fits(device):
    model, budget = Model().to(device), budget_of(None)
    optimizer = torch.optim.Adam(model.parameters())
    budget.manage(model, optimizer)
    step(model, budget)
    optimizer.step()
    weights = [weight for weight in map(_C.Weight.of, model.state_dict().values()) if weight]
    assert len(weights) == FROZEN
    assert not any(weight.has_home() for weight in weights)


@pytest.mark.sim
def test_tables_and_then_the_last_layers_go_until_half_of_the_room_is_free():
    model = Model().to("sim")
    limit = torch.accelerator.memory_allocated() - 3 * WEIGHT_BYTES
    (budget := budget_of(limit)).manage(model)
    layers = {name.split(".")[1] for name in names_away(model) if name.startswith("layers")}
    assert layers == {"1", "2", "3"}
    assert {"places.weight"} == {name for name in names_away(model) if "layers" not in name}
    del budget
    assert 0.4 * limit < torch.accelerator.memory_allocated() < 0.6 * limit


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def load_other_values(model):
    model.load_state_dict({name: value * 0.5 for name, value in values(model).items()})


def merge_adapters(model):
    for layer in model.layers:
        layer.experts[0].weight.data += layer.adapter[1].weight.data @ layer.adapter[0].weight.data


def replace_a_weight(model):
    model.layers[3].experts[1].weight.data = model.layers[3].experts[1].weight.data * 2


def generate(model):
    with torch.inference_mode():
        return model(tokens_for(model)).cpu()


USES = {
    "torch.save": saved_and_loaded,
    "safetensors": lambda model: safetensors.torch.load(
        safetensors.torch.save(model.layers.state_dict())
    ),
    "deepcopy": lambda model: values(copy.deepcopy(model)),
    "pickle": lambda model: values(pickle.loads(pickle.dumps(model))),
    "generation": generate,
    "load_state_dict": load_other_values,
    "merging": merge_adapters,
    "replacing": replace_a_weight,
    "to a dtype": lambda model: values(model.double()),
    "to the CPU and back": lambda model: values(
        (lambda device: model.cpu().to(device))(model.head.weight.device)
    ),
    "thawing": lambda model: values(model.layers[3].requires_grad_()),
}


@pytest.mark.parametrize("use", USES)
def test_a_weight_that_is_away_is_right_for_every_reader_and_writer(device, use):
    plain, model, budget = Model().to(device), Model().to(device), budget_of()
    budget.manage(model)
    for seed in range(2):
        assert_identical(USES[use](model), USES[use](plain))
        assert_identical(step(model, budget, seed), step(plain, seed=seed))
    assert_identical(values(model), values(plain))
    for parameter in model.layers[3].experts.parameters():  # The budget has kept up with it.
        assert (_C.Weight.of(parameter) is None) == (use == "thawing")


def test_a_write_between_forward_and_backward_is_caught_as_in_plain_torch(device):
    model, budget = Model().to(device), budget_of()
    with budget:
        loss = budget.manage(model)(tokens_for(model))
    model.head.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_a_layer_that_is_frozen_later_and_a_second_model_are_managed_too(device):
    model, other, budget = Model().to(device).requires_grad_(), Model().to(device), budget_of()
    budget.manage(model)
    assert all("mixer" in name for name in names_away(model))
    model.layers[0].requires_grad_(False)
    budget.manage(other)
    model.layers[1].requires_grad_(False)
    step(model, budget)
    assert all(_C.Weight.of(each.weight) for layer in model.layers[:2] for each in layer.experts)
    assert len(names_away(other)) == FROZEN


def test_a_frozen_view_of_a_trained_parameter_stays(device):
    model = nn.Linear(WIDTH, WIDTH).to(device)
    model.register_buffer("view", model.weight.detach()[1:])
    (budget := budget_of()).manage(model)
    assert names_away(model) == []
    assert pickle.loads(pickle.dumps(budget)).manage(model) is model


def wrapped(linear):
    linear.weight = nn.Parameter(tse.WrapperTensor(linear.weight.data), requires_grad=False)
    return linear, [linear.weight.inner]


def torchao_int8(linear):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(linear, Int8WeightOnlyConfig())
    return linear, [max(placing.holders(linear.weight), key=lambda each: each.nbytes)]


def bitsandbytes_nf4(linear):
    packed = bitsandbytes.nn.Linear4bit(
        512, 512, bias=False, quant_type="nf4", compress_statistics=False
    )
    packed.load_state_dict(linear.state_dict())
    packed.to(linear.weight.device)
    return packed, [packed.weight, packed.weight.quant_state.absmax]


def opaque_kernel(linear):
    packed = PackedLinear(linear)
    return packed, [packed.weight, packed.scales]


def compiled(linear):
    linear.compile(backend="aot_eager")
    return linear, [linear.weight]


@pytest.mark.filterwarnings("ignore:::(bitsandbytes|torchao)")
@pytest.mark.parametrize("kind", [wrapped, torchao_int8, bitsandbytes_nf4, opaque_kernel, compiled])
def test_the_data_of_every_kind_of_weight_leaves(device, kind):
    layer, holders = kind(nn.Linear(512, 512, bias=False).requires_grad_(False).to(device))
    x = torch.randn(4, 512).to(device).requires_grad_()
    expected = torch.autograd.grad(layer(x).square().sum(), x)
    budget = budget_of()
    budget.manage(layer)
    assert all(map(is_away, holders))
    with budget:
        loss = layer(x).square().sum()
    assert_identical(torch.autograd.grad(loss, x)[0].cpu(), expected[0].cpu())


def test_the_model_is_whole_after_an_exception_and_after_the_budget_dies(device):
    plain, model, budget = Model().to(device), Model().to(device), budget_of()
    budget.manage(model)
    with pytest.raises(IndexError), budget:
        model(tokens_for(model) + WIDTH)
    assert_identical(step(model, budget), step(plain))
    with no_cycle_collector():
        del budget
        assert _C.Weight.of(model.head.weight) is None
    assert_identical(step(model), step(plain))
    (budget := budget_of()).manage(model)
    assert_identical(step(model, budget), step(plain))


def test_the_budget_keeps_neither_the_model_nor_its_homes_alive(device, tmp_path):
    model, budget = Model().to(device), budget_of(directory=tmp_path)
    optimizer = torch.optim.Adam(model.parameters())
    budget.manage(model, optimizer)
    weight = _C.Weight.of(model.head.weight)
    weight.prefetch()
    weight.prepare_use()
    references = weakref.ref(model), weakref.ref(optimizer)
    with no_cycle_collector():
        del model, optimizer
        assert [reference() for reference in references] == [None, None]
        assert spill_files(tmp_path) == []
        if torch.__version__ < "2.10":  # It does not say when a storage dies, so a block must look.
            del weight
            with budget:
                pass
        assert device != "sim" or sim_device.counters().pinned_bytes == 0


def test_ctrl_c_at_any_line_of_manage_leaves_the_model_whole(device):
    expected, interrupts = values(Model(layers=1)), 0

    def trace(frame, event, _):
        nonlocal lines
        lines -= event == "line"
        if lines == 0:
            raise KeyboardInterrupt
        return trace if "_weights" in frame.f_code.co_filename else None

    for start in range(1, 10**6, 37):
        model, budget, lines, before = Model(layers=1), budget_of(), start, sys.gettrace()
        sys.settrace(trace)
        try:
            budget.manage(model, device=device)
            break
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(before)
        assert_identical(values(model), expected)
        budget.manage(model, device=device)
        assert_identical(values(model), expected)
        assert len(names_away(model)) == 6
    assert interrupts > 10


@pytest.mark.sim
def test_a_model_that_is_larger_than_the_card_gets_there_one_tensor_at_a_time(monkeypatch, capsys):
    monkeypatch.setattr(placing, "_QUIET_BYTES", 0)
    plain, model = Model(layers=16), Model(layers=16)
    originals = [weakref.ref(each.untyped_storage()) for each in model.state_dict().values()]
    frozen_bytes, budget = 50 * WEIGHT_BYTES, budget_of(None)
    with sim_device.allocator_scale(16384), sim_device.capacity(frozen_bytes // 2):
        budget.manage(model, device="sim")
    assert "Moving weights: 100%" in capsys.readouterr().err
    assert {each.device.type for each in model.state_dict().values()} == {"sim"}
    assert not any(original() for original in originals)
    assert 0.6 * frozen_bytes < sim_device.counters().peak_pinned_bytes < frozen_bytes
    assert not is_away(model.layers[0].mixer)
    assert_identical(step(model, budget), step(plain.to("sim")))


def test_a_mapped_checkpoint_counts_before_it_is_read_and_its_pages_leave(tmp_path):
    path, names = tmp_path / "model.safetensors", "abcdefgh"
    safetensors.torch.save_file({name: torch.ones(2 * MIB) for name in names}, path)
    model = nn.ParameterDict(safetensors.torch.load_file(path)).requires_grad_(False)
    before = resident_bytes()
    budget = tse.MemoryBudget(before + 32 * MIB, directory=tmp_path)
    budget.manage(model)
    assert 5 <= len(names_away(model)) <= 7
    assert resident_bytes() < before + 16 * MIB
    assert all(model[name].sum() == 2 * MIB for name in names)


def test_ddp_writes_rank_zeros_weights_to_those_that_are_away(tmp_path):
    run_python(
        ROOT / "test" / "weights" / "ddp_ranks.py",
        tmp_path,
        env={"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
    )


def assert_refused(model, cause, budget=None, **arguments):
    before = {name: each.device for name, each in model.state_dict().items()}
    budget = budget or budget_of()
    with pytest.raises(RuntimeError, match=f"cannot manage this model, because .*{cause}"):
        budget.manage(model, **arguments)
    assert {name: each.device for name, each in model.state_dict().items()} == before
    plain = [each for each in model.state_dict().values() if type(each) is torch.Tensor]
    assert not any(map(_C.Weight.of, plain))


def test_a_sharded_model_is_refused():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model = Model()
        fully_shard(model.layers[0], mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        assert_refused(model, "FSDP")
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_with_no_data_or_that_device_map_has_offloaded_is_refused():
    import accelerate

    assert_refused(Model().to("meta"), "words.weight is on the meta device")
    assert_refused(accelerate.cpu_offload(Model(), "cpu"), "device_map has offloaded")


def test_too_little_disk_is_refused(monkeypatch):
    usage = refusals.shutil.disk_usage("/")._replace(free=WEIGHT_BYTES)
    monkeypatch.setattr(refusals.shutil, "disk_usage", lambda _: usage)
    assert_refused(Model(), "has only 16.0 KiB free")


@pytest.mark.sim
def test_what_an_accelerator_cannot_serve_is_refused(monkeypatch):
    model = Model().to("sim")
    with graphs.capture():
        assert_refused(model, "a graph is being captured")
    with sim_device.capacity(8 * WEIGHT_BYTES):
        assert_refused(Model().requires_grad_(), "freeze them first", device="sim")
    monkeypatch.setattr(refusals, "available_host_bytes", lambda: WEIGHT_BYTES)
    assert_refused(model, "only 16.0 KiB is free")
    monkeypatch.setattr(torch.sim, "addresses_pinned_memory", False)
    assert_refused(Model(), "addresses_pinned_memory", device="sim")


@pytest.mark.sim
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch cannot say that it captures")
def test_a_weight_that_a_graph_has_captured_keeps_its_address():
    model, budget = Model().to("sim"), budget_of()
    weight = _C.Weight.of(budget.manage(model).head.weight)
    torch.accelerator.synchronize()
    with graphs.capture():
        model.head.weight.sum()
    weight.prefetch()
    assert weight.place() == "at home"


def test_bad_arguments_name_their_cause():
    model = Model()
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, not str"):
        budget_of().manage("gpt2")
    with pytest.raises(TypeError, match="call manage once for each"):
        budget_of().manage(model, [torch.optim.SGD(model.parameters())])
