"""Where CUDA's ops differ from the CPU's, the simulated device's are like CUDA's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import sim_device
from sim_device import Rates

pytestmark = pytest.mark.sim

aten = torch.ops.aten


def heads(count):
    """Laid out as a projection leaves them."""
    return torch.randn(2, 16, count, 8, device="sim").transpose(1, 2)


def saved_by(work):
    saved = []  # The graph holds this list, so the list must not hold the graph.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: 0):
        return work(), saved


def shared(tensor):
    """A tensor that stays copy-on-write until something takes its mutable address."""
    twin = tensor._lazy_clone()
    assert torch._C._is_cow_tensor(twin)
    return twin


def observed(work):
    with torch.autograd.profiler.profile() as profile:
        work()
    return [event.name for event in profile.function_events]


def seconds(work):
    """A byte takes a second, and so does an operation."""
    torch.accelerator.synchronize()
    with sim_device.rates(Rates(1, 1, 1, 1e-9, 1e-9)):
        began = sim_device.now()
        work()
        torch.accelerator.synchronize()
        return round(sim_device.now() - began)


class TestAttention:
    def test_it_saves_its_own_inputs_and_output_and_little_else(self):
        inputs = [heads(count).requires_grad_() for count in (4, 1, 1)]
        output, saved = saved_by(lambda: F.scaled_dot_product_attention(*inputs, enable_gqa=True))
        large = {x.data_ptr() for x in (*inputs, output)}
        assert large < {x.data_ptr() for x in saved}
        assert [(x.shape, x.dtype) for x in saved if x.data_ptr() not in large] == [
            ((2, 4, 16, 1), torch.float32),
            ((), torch.int64),
            ((), torch.int64),
        ]

    def test_results_have_the_layouts_of_the_inputs(self):
        inputs = [heads(4).requires_grad_(), heads(2).contiguous().requires_grad_(), heads(2)]
        output = F.scaled_dot_product_attention(*inputs, enable_gqa=True)
        grads = torch.autograd.grad(output.sum(), inputs[:2])
        assert output.stride() == inputs[0].stride()
        assert [grad.stride() for grad in grads] == [x.stride() for x in inputs[:2]]

    def test_it_takes_the_mutable_address_of_all_that_it_reads(self):
        inputs = [shared(heads(2)) for _ in range(3)]
        results = aten._scaled_dot_product_cudnn_attention(*inputs, None, True)
        assert not any(map(torch._C._is_cow_tensor, inputs))
        read = [shared(x) for x in (heads(2), *inputs, *results[:2])]
        aten._scaled_dot_product_cudnn_attention_backward(
            *read, *results[6:8], None, *results[2:6], 0.0, False
        )
        assert not any(map(torch._C._is_cow_tensor, read))

    def test_the_cpus_op_is_neither_seen_nor_allowed(self):
        x = heads(2)
        names = observed(lambda: F.scaled_dot_product_attention(x, x, x))
        assert [name for name in names if "::_scaled" in name] == [
            "aten::_scaled_dot_product_cudnn_attention"
        ]
        with pytest.raises(NotImplementedError, match="only on the CPU"):
            aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)


READERS = {
    "cast": lambda x: x.bfloat16(),
    "cat": lambda x: torch.cat([x, x]),
    "dropout": F.dropout,
    "embedding": lambda x: F.embedding(torch.arange(2, device="sim"), x),
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "log_softmax": lambda x: x.log_softmax(0),
    "mean": lambda x: x.mean(-1),
    "mm": lambda x: x @ x.t(),
    "mul": lambda x: x * x,
    "silu_backward": lambda x: aten.silu_backward(x, x),
    "to_host": lambda x: x.cpu(),
}


@pytest.mark.parametrize("op", READERS.values(), ids=READERS)
def test_other_ops_take_no_mutable_address_of_what_they_read(op):
    x = shared(torch.ones(4, 4, device="sim"))
    op(x)
    assert torch._C._is_cow_tensor(x)


def test_gaps_in_a_strided_view_cost_no_time():
    x = torch.ones(8, 8, device="sim")
    assert seconds(x[:, :4].neg) == x.nbytes


def test_grouped_product_is_one_kernel_that_never_blocks_the_host():
    x, weights = (
        torch.randn(shape, dtype=torch.bfloat16, device="sim", requires_grad=True)
        for shape in [(32, 16), (2, 16, 24)]
    )
    ends = torch.tensor([8, 32], dtype=torch.int32).to("sim")
    sim_device.reset_counters()
    y = torch._grouped_mm(x, weights, ends)
    assert sim_device.counters().host_blocks == 0
    assert torch.equal(y, torch.cat([x[:8] @ weights[0], x[8:] @ weights[1]]))
    grad, flops = torch.ones_like(y), 2 * 32 * 16 * 24
    assert seconds(lambda: torch._grouped_mm(x, weights, ends)) == flops
    assert seconds(lambda: torch.autograd.grad(y, (x, weights), grad)) == 2 * flops


def test_histogram_counts_integers():
    counts = torch.tensor([0, 2, 2], dtype=torch.int32).to("sim").histc(3, 0, 2)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 0, 2])


DRAWS = {
    "dropout": lambda device: F.dropout(torch.ones(64, device=device)),
    "permutation": lambda device: torch.randperm(64, device=device),
    "normal": lambda device: torch.randn(64, device=device),
}


class TestRandomNumbers:
    @pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
    def test_each_device_draws_from_its_own_generator_alone(self, draw):
        generators = [torch.default_generator, *torch.sim.default_generators]
        before = [generator.get_state() for generator in generators]
        first = draw("sim:1")
        unmoved = [torch.equal(g.get_state(), s) for g, s in zip(generators, before, strict=True)]
        assert unmoved == [True, True, False]
        assert not torch.equal(draw("sim:1"), first)
        torch.sim.set_rng_state(before[2], "sim:1")
        assert torch.equal(draw("sim:1"), first)
        assert torch.equal(draw("cpu"), first.cpu()), "one seed gives every device the same numbers"

    def test_a_generator_can_be_made_and_cloned_but_must_be_the_devices(self):
        generator = torch.Generator("sim").manual_seed(5)
        twins = [generator, generator.clone_state()]
        draws = [torch.rand(8, device="sim", generator=twin) for twin in [*twins, None]]
        assert [torch.equal(draws[0], draw) for draw in draws[1:]] == [True, False]
        with pytest.raises(RuntimeError, match="device type for generator"):
            torch.rand(8, device="sim", generator=torch.Generator())

    def test_a_checkpoint_inside_a_compiled_graph_draws_the_same_mask_again(self):
        x = torch.ones(64, device="sim", requires_grad=True)
        y = torch.compile(
            lambda x: checkpoint(F.dropout, x, use_reentrant=False),
            backend="aot_eager",
            fullgraph=True,
        )(x)
        state = torch.sim.get_rng_state()
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
        assert torch.equal(torch.sim.get_rng_state(), state)

    def test_dropout_is_one_kernel_that_saves_a_mask_of_bytes(self):
        x = torch.ones(64, device="sim", requires_grad=True)
        output, saved = saved_by(lambda: F.dropout(x))
        assert output.grad_fn.name() == "NativeDropoutBackward0"
        assert [mask.dtype for mask in saved] == [torch.bool]
        assert seconds(lambda: F.dropout(x)) == 64 * (4 + 4 + 1)


def add_kernel(source, total, twice):
    total += source
    twice.copy_(2 * source)


class TestLaunch:
    @pytest.fixture
    def tensors(self):
        return [torch.ones(2, 4, device="sim") for _ in range(3)]

    @staticmethod
    def launch(source, total, twice, **options):
        sim_device.launch(add_kernel, reads=[source], updates=[total], writes=[twice], **options)

    def test_it_computes_unseen_and_bumps_no_version(self, tensors):
        versions = [x._version for x in tensors]
        assert observed(lambda: self.launch(*tensors)) == []
        assert [x._version for x in tensors] == versions
        assert [x.sum().item() for x in tensors] == [8, 16, 16]

    def test_it_takes_mutable_addresses(self, tensors):
        twins = [shared(x) for x in tensors]
        self.launch(*twins)
        assert not any(map(torch._C._is_cow_tensor, twins))
        assert [x.sum().item() for x in tensors] == [8, 8, 8]

    @pytest.mark.parametrize(("flops", "expected"), [(0, 4 * 32), (1000, 1000)])
    def test_it_costs_its_bytes_or_its_arithmetic(self, tensors, flops, expected):
        assert seconds(lambda: self.launch(*tensors, flops=flops)) == expected

    def test_the_race_detector_sees_it(self, tensors):
        torch.accelerator.synchronize()
        with torch.Stream():
            self.launch(*tensors)
        tensors[0].neg()
        assert sim_device.take_reports() == []
        tensors[1].neg()
        (report,) = sim_device.take_reports()
        assert "while add_kernel on stream" in report
        torch.accelerator.synchronize()

    def test_tensors_that_no_kernel_could_use_are_refused(self, tensors):
        with pytest.raises(ValueError, match="needs tensors on sim, not on cpu"):
            self.launch(torch.ones(2, 4), *tensors[1:])
        with pytest.raises(RuntimeError, match="same device"):
            self.launch(tensors[0].to("sim:1"), *tensors[1:])
        with pytest.raises(ValueError, match="must update or write"):
            sim_device.launch(add_kernel, reads=tensors)
