"""The stacks train rightly, and have the habits of the libraries that they stand for."""

import pytest
import torch

import sim_device
from sim_device import fused, llama, packed
from sim_device.stacks import STACKS, compiled_inside_checkpoint

pytestmark = [
    pytest.mark.sim,
    pytest.mark.filterwarnings("ignore:The .grad attribute"),  # Dynamo asks every input for it.
]

BUILDERS = {**STACKS, "compiled inside checkpoint": compiled_inside_checkpoint}


def built(name, device="sim", layers=2):
    torch.manual_seed(0)
    return BUILDERS[name](device, layers)


def gradients(stack):
    torch.manual_seed(1)
    stack.model.zero_grad()
    stack.loss(stack.tokens(1, 32)).backward()
    return [p.grad.cpu() for p in stack.model.parameters() if p.requires_grad]


def assert_near(actual, expected):
    """As near as bf16 allows, when the roundings come in another order."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).float().norm() <= 0.03 * wanted.float().norm()


def saved_bytes(stack):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
        stack.loss(stack.tokens(1, 32))
    return sum(sizes)


@pytest.mark.parametrize("name", BUILDERS)
def test_gradients_follow_the_seed_with_checkpointing_on_or_off(name):
    if name == "compiled" and torch.__version__ < "2.11":
        pytest.skip("this torch's compiled checkpoint changes the bits by itself")
    expected = gradients(built(name))
    assert all(grad.isfinite().all() and grad.any() for grad in expected)
    stack = built(name)
    unchecked_bytes = saved_bytes(stack)
    stack.set_checkpointing(True)
    assert saved_bytes(stack) < unchecked_bytes
    assert all(map(torch.equal, gradients(stack), expected))
    stack.set_checkpointing(False)
    assert saved_bytes(stack) == unchecked_bytes
    assert all(map(torch.equal, gradients(stack), expected))


@pytest.mark.parametrize(
    ("name", "checkpointing", "runs"),
    [("compiled", False, 2), ("compiled inside checkpoint", True, 4)],
)
def test_compiled_layers_really_run_as_graphs(name, checkpointing, runs):
    stack = built(name)
    stack.set_checkpointing(checkpointing)
    gradients(stack)
    with torch.autograd.profiler.profile() as profile:
        gradients(stack)
    assert [event.name for event in profile.function_events].count("CompiledFunction") == runs


@pytest.mark.parametrize(("name", "slowdown"), [("plain", 1.25), ("qlora_fused", 1.44)])
def test_checkpointing_takes_the_time_that_the_manual_gives(name, slowdown):
    # These are first steps, so the driver's costs would hide the steady ratio.
    with llama.h100(), sim_device.costs(sim_device.NO_COSTS):
        stack, times = built(name, layers=None), []
        for enabled in (False, True):
            stack.set_checkpointing(enabled)
            stack.model.zero_grad()
            tokens, began = stack.tokens(), sim_device.now()
            stack.loss(tokens).backward()
            torch.accelerator.synchronize()
            times.append(sim_device.now() - began)
    assert times[1] / times[0] == pytest.approx(slowdown, abs=0.02)


class TestFusedKernels:
    def test_gradients_are_near_the_plain_models(self):
        assert_near(gradients(built("fused")), gradients(built("plain")))

    def test_they_run_as_torch_ops_on_another_device(self):
        assert_near(gradients(built("fused", "cpu")), gradients(built("fused")))

    def test_attention_for_other_accelerators_gives_the_same_gradients(self, monkeypatch):
        def run_on_the_device(kernel, reads=(), updates=(), writes=(), flops=0):
            kernel(*(x.data for x in (*reads, *updates, *writes)))

        stack = built("fused")
        expected = gradients(stack)
        monkeypatch.setattr(fused, "launch", run_on_the_device)
        stack.set_checkpointing(True)
        assert_near(gradients(stack), expected)

    def test_they_show_only_allocations_and_autograds_own_views(self):
        stack = built("fused", layers=1)
        with torch.autograd.profiler.profile() as profile:
            gradients(stack)
        inside = {}
        for event in profile.function_events:
            if event.name.removesuffix("Backward") in {"Norm", "Gate", "Rotation", "Attention"}:
                inside[event.name] = {child.name for child in event.cpu_children}
        assert len(inside) == 8
        assert set().union(*inside.values()) <= {"aten::empty", "aten::empty_like", "aten::view_as"}

    def test_rotation_works_in_place_without_saying_so(self):
        query, key = (torch.ones(1, 1, 2, 4, device="sim", requires_grad=True) * 1 for _ in "qk")
        cos, sin = torch.zeros(1, 2, 4, device="sim"), torch.ones(1, 2, 4, device="sim")
        version = query._version
        rotated, _ = fused.Rotation.apply(query, key, cos, sin)
        assert (rotated.data_ptr(), query._version) == (query.data_ptr(), version)
        assert query[0, 0, 0].tolist() == [-1, -1, 1, 1]

    def test_gates_backward_writes_over_what_it_saved(self):
        inputs = [torch.ones(4, device="sim", requires_grad=True) for _ in range(2)]
        grads = torch.autograd.grad(fused.Gate.apply(*inputs).sum(), inputs)
        assert [x.data_ptr() for x in inputs] == [grad.data_ptr() for grad in grads]
        assert inputs[1].tolist() == pytest.approx([torch.ones(()).sigmoid().item()] * 4)


@pytest.mark.parametrize("where", ["sim", "cpu"])
def test_packed_layer_takes_half_a_byte_a_weight_and_saves_nothing(where):
    linear = torch.nn.Linear(128, 32, bias=False, device=where)
    layer, x = packed.PackedLinear(linear), torch.randn(3, 128, device=where, requires_grad=True)
    weight = layer.unpacked()
    assert layer.weight.nbytes == linear.weight.numel() // 2
    assert (weight - linear.weight).abs().max() <= 1.001 * linear.weight.abs().max() / 14
    y = layer(x)
    assert y.grad_fn.saved_tensors == ()
    assert torch.equal(y, x @ weight.t())
    assert torch.equal(torch.autograd.grad(y, x, y)[0], y @ weight)
