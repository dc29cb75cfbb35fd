"""`MemoryBudget.manage` for an optimizer's state. The oracle is training with no budget."""

import copy
import io
import sys

import pytest
import torch
from torch import nn, optim

import sim_device
from offload_support import MIB, assert_identical
from support import run_code
from weights.models import WEIGHT_BYTES, WIDTH, budget_of, ignores_misses, is_away, values

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the CPU's homes need Linux"),
    ignores_misses,
]
LAYERS = 12


class Normalized(optim.Optimizer):
    """Like many outside torch, it computes one figure over a whole group."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure):
        torch.enable_grad()(closure)()
        for group in self.param_groups:
            scale = sum(parameter.grad.norm() for parameter in group["params"])
            for parameter in group["params"]:
                state = self.state[parameter]
                state["mean"] = state.get("mean", 0) * 0.5 + parameter.grad / scale
                parameter.sub_(state["mean"])


OPTIMIZERS = {
    **{
        f"{cls.__name__}, foreach={foreach}": (cls, {"foreach": foreach})
        for cls in (
            *(optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax),
            *(optim.AdamW, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
        )
        for foreach in (False, True)
    },
    "fused AdamW": (optim.AdamW, {"fused": True}),
    "amsgrad": (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "foreach": True}),
    "SGD": (optim.SGD, {"momentum": 0.9, "foreach": True}),
    "LBFGS": (optim.LBFGS, {"max_iter": 2}),
    "another library's": (Normalized, {}),
    **({"Muon": (optim.Muon, {})} if hasattr(optim, "Muon") else {}),
}


def make(device, cls=optim.AdamW, layers=3, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))).to(device)
    return model, cls(model.parameters(), **settings)


def backward(model, scale=lambda loss: loss):
    model.zero_grad()
    loss = model(torch.eye(WIDTH)[:2].to(model[0].weight.device)).sin().sum()
    scale(loss).backward()
    return loss


def train(model, optimizer, steps=3):
    def closure():
        loss = backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return values(model)


def large_state(optimizer):
    entries = (each for state in optimizer.state.values() for each in state.values())
    return [each for each in entries if torch.is_tensor(each) and each.nbytes >= WEIGHT_BYTES]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_gives_the_same_bits_with_its_state_at_home(device, name):
    cls, settings = OPTIMIZERS[name]
    model, optimizer = make(device, cls, **settings)
    (budget := budget_of()).manage(model)
    budget.manage(model, optimizer)
    assert_identical(train(model, optimizer), train(*make(device, cls, **settings)))
    assert large_state(optimizer) or cls is optim.Adafactor
    assert all(map(is_away, large_state(optimizer))) or device == "cpu"
    assert all(each.has_home() for each in budget._weights._roster.weights)


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_skips_the_same_steps_and_schedules_apply(device, fused):
    def run(budget):
        model, optimizer = make(device, fused=fused)
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**10)
        if budget:
            budget.manage(model, optimizer)
        for index in range(4):
            backward(model, scaler.scale)
            model[2].weight.grad[0, 0] *= torch.inf if index == 1 else 1
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        assert scaler.get_scale() == 2**9
        return values(model)

    assert_identical(run(budget_of()), run(None))


def test_a_checkpoint_resumes_with_or_without_the_budget(device):
    expected = train(*make(device), steps=4)
    model, optimizer = make(device)
    (budget := budget_of()).manage(model, optimizer)
    train(model, optimizer, steps=2)
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    assert_identical(train(*copy.deepcopy((model, optimizer)), steps=2), expected)
    for is_managed in (False, True):
        weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        model, optimizer = make(device)
        if is_managed:
            budget.manage(model, optimizer)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert all(map(is_away, large_state(optimizer))) == is_managed
        assert_identical(train(model, optimizer, steps=2), expected)
    with pytest.raises(ValueError, match="doesn't match the size"):
        optimizer.load_state_dict(make(device, layers=2)[1].state_dict())


def test_an_optimizer_goes_on_after_an_exception_and_after_the_budget_dies(device):
    model, optimizer = make(device)
    (budget := budget_of()).manage(model, optimizer)
    train(model, optimizer, steps=1)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(model, optimizer, steps=1)
    del budget
    assert_identical(train(model, optimizer, steps=1), train(*make(device)))


@pytest.mark.filterwarnings("ignore:::torch")
def test_a_compiled_update_runs_as_it_is_and_the_next_block_finds_its_state():
    def run(budget):
        model, optimizer = make("cpu", optim.SGD, layers=1, momentum=0.9)
        if budget:
            budget.manage(model, optimizer)
        update = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(2):
            backward(model)
            update()
            with budget or torch.no_grad():
                assert all(map(is_away, large_state(optimizer))) == bool(budget)
        return values(model)

    assert_identical(run(budget_of()), run(None))


@pytest.mark.sim
@pytest.mark.parametrize("settings", [{"fused": True}, {"foreach": True}, {"foreach": False}])
@pytest.mark.parametrize(("times_the_weights", "fits"), [(2.75, False), (4.75, True)])
def test_the_limit_holds_from_the_first_update_and_through_loading(
    settings, times_the_weights, fits
):
    limit = int(times_the_weights * LAYERS * WEIGHT_BYTES)
    model, optimizer = make("sim", layers=LAYERS, **settings)
    (budget := budget_of(limit)).manage(model, optimizer)
    train(model, optimizer)
    assert torch.accelerator.max_memory_allocated() <= limit
    assert (sim_device.counters().pinned_bytes == 0) == fits
    assert sim_device.counters().peak_pinned_bytes <= 1.1 * 2 * LAYERS * WEIGHT_BYTES

    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    optimizer = optim.AdamW(model.parameters(), **settings)
    budget.manage(model, optimizer)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    assert torch.accelerator.max_memory_allocated() <= limit


def test_the_cpus_resident_memory_stays_under_the_limit_through_the_updates(tmp_path):
    run_code(
        f"""
        import re, torch, torch_storage_ext as tse
        def status(name):
            return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
        warm = torch.optim.Adam([torch.ones(2, requires_grad=True)], foreach=True)
        warm.param_groups[0]["params"][0].sum().backward()
        warm.step()
        model = torch.nn.ParameterList(torch.ones(2**19) for _ in range(24))
        for each in model:
            each.grad = torch.ones_like(each)
        limit = status("VmRSS") + {32 * MIB}  # The state takes 96 MiB, and its temporaries 48.
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        budget = tse.MemoryBudget(limit, directory="{tmp_path}")
        budget.manage(model, optimizer)
        for _ in range(3):
            optimizer.step()
        assert status("VmHWM") <= limit, (status("VmHWM") - limit) >> 20
        """
    )
