"""Each op that may be replayed gives the plain bits, under the settings that it first ran with."""

import contextlib
import ctypes
import ctypes.util
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from budget_support import (
    anchor,
    assert_recomputed_as_plain,
    dropping_budget,
    finish,
    needs_replay,
)
from offload_support import assert_identical, leaf

SHAPE = (3, 4, 21, 21)  # Odd, so that vectorised loops have tails.
aten = torch.ops.aten
pytestmark = needs_replay


def like(x, *shape):
    return torch.nn.Parameter(torch.randn(shape).to(x.device, x.dtype), requires_grad=False)


def indices(x):
    return torch.tensor([2, 0, 1, 1], device=x.device)


def flat(x):
    return x.flatten(0, 1)


ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu silu softplus"
OPS = {name: getattr(F, name) for name in ACTIVATIONS.split()} | {
    "_to_copy": lambda x: x.double(),
    "clone": lambda x: x.clone(memory_format=torch.channels_last),
    "cat": lambda x: torch.cat([x, x[:1], x]),
    "stack": lambda x: torch.stack([x, x], 2),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "constant_pad_nd": lambda x: F.pad(x, (1, 2), value=0.5),
    "flip": lambda x: x.flip(1, 3),
    "roll": lambda x: x.roll(2, 1),
    "tril": torch.tril,
    "triu": lambda x: x.triu(1),
    "index_select": lambda x: x.index_select(1, indices(x)),
    "embedding": lambda x: F.embedding(indices(x), x.flatten(1)),
    "masked_fill": lambda x: x.masked_fill(x > 0, -1.0),
    "where": lambda x: torch.where(x > 0, x, 0.25),
    "glu": lambda x: F.glu(x, 1),
    "threshold": lambda x: F.threshold(x, 0.1, 2.0),
    "amax": lambda x: x.amax(1),
    "mean": lambda x: x.mean((0, 2)),
    "sum": lambda x: x.sum(-1, dtype=torch.float64),
    "var": lambda x: x.var(-1),
    "linalg_vector_norm": lambda x: x.norm(dim=-1),
    "_softmax": lambda x: x.softmax(-1),
    "_safe_softmax": lambda x: aten._safe_softmax(x, -1),
    "_log_softmax": lambda x: x.log_softmax(1),
    "native_layer_norm": lambda x: F.layer_norm(x, [21], like(x, 21), like(x, 21)),
    "native_group_norm": lambda x: F.group_norm(x, 2, like(x, 4), like(x, 4)),
    "rms_norm": lambda x: F.rms_norm(x, [21], like(x, 21)),
    "batch_norm in training": lambda x: F.batch_norm(x, like(x, 4), like(x, 4), training=True),
    "batch_norm in evaluation": lambda x: F.batch_norm(x, like(x, 4), like(x, 4).abs()),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 2),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 3, 2),
    "upsample_nearest2d": lambda x: F.interpolate(x, scale_factor=2),
    "mm": lambda x: x.view(-1, 21) @ like(x, 70, 21).t(),
    "addmm": lambda x: F.linear(x, like(x, 70, 21), like(x, 70)),
    "bmm": lambda x: flat(x) @ flat(x).mT,
    "baddbmm": lambda x: torch.baddbmm(flat(x), flat(x), flat(x), beta=0.5),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "convolution": lambda x: F.conv2d(x, like(x, 8, 4, 3, 3), like(x, 8), padding=1),
    "depthwise convolution": lambda x: F.conv2d(x, like(x, 4, 1, 3, 3), groups=4),
    "transposed convolution": lambda x: F.conv_transpose2d(x, like(x, 4, 2, 3, 3), stride=2),
    "in place": lambda x: (x + 1).mul_(x).relu_(),
    "in place on a part": lambda x: (y := x * 2, y[1:].mul_(3))[0],
    "in place, and read before": lambda x: (y := x * 2).cos() + y.detach().add(1).add_(y),
    "unaligned and strided": lambda x: x[1:, :, 1::2, 1:].erf(),
    "a scalar on the CPU": lambda x: x * torch.tensor(1.5),
}


def assert_replayed(name, op, device, dtype=torch.float32):
    """The op's result is dropped, and comes back with the same bytes."""
    budget = dropping_budget(device)
    with budget:
        source = anchor(leaf(device, *SHAPE, dtype=dtype))
        result = op(source)
        with torch.no_grad():
            original = result.cpu().clone()
        nbytes = result.untyped_storage().nbytes()
        savers = source.sin(), leaf(device, 1).expand(result.shape) * result
        del source, result
    before = budget.stats.bytes_recomputed
    restored = savers[1].grad_fn._saved_other
    assert budget.stats.bytes_recomputed - before >= nbytes, name
    assert_identical({name: restored.detach().cpu()}, {name: original})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_listed_op_is_replayed_exactly(dtype, device):
    for name, op in OPS.items():
        if device == "cpu" or "convolution" not in name:
            assert_replayed(name, op, device, dtype)


@pytest.mark.skipif(not hasattr(torch, "_fused_rms_norm"), reason="this torch lacks the op")
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_composite_op_is_replayed_where_the_device_has_a_kernel_for_it():
    """CUDA has one for `nn.RMSNorm`. This gives the CPU one."""

    def kernel(x, shape, weight, eps):
        torch.autograd._enable_record_function(False)
        try:
            scale = x.square().mean(-1, keepdim=True).rsqrt()
            return x * scale, scale
        finally:
            torch.autograd._enable_record_function(True)

    def program(context):
        x, factor = leaf("cpu", 32, 64).detach(), leaf("cpu", 64)
        with context:
            source = anchor(x)
            loss = (source * factor).sum()
            loss = loss + (torch._fused_rms_norm(source, [64], None, None)[0] * factor).sum()
            del source
        return torch.autograd.grad(loss, factor)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm", kernel, "CPU")
        assert_recomputed_as_plain(program, "cpu", at_least_bytes=32 * 64 * 4)


def test_convolution_is_not_replayed_where_its_library_may_choose_another_plan(accelerator):
    x = leaf(accelerator, *SHAPE)
    with dropping_budget(accelerator) as budget:
        loss = finish(OPS["convolution"](x))
    loss.backward()
    assert budget.stats.bytes_recomputed == 0


def pointwise_overloads():
    """Those of torch's pointwise ops that take one to three float tensors and nothing else."""
    sample = torch.rand(2)
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        if not qualified.startswith("aten::"):
            continue
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        if torch.Tag.pointwise not in op.tags or torch.Tag.nondeterministic_seeded in op.tags:
            continue
        required = [each for each in op._schema.arguments if not each.has_default_value()]
        is_composite = op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        if is_composite or any(each.is_out or str(each.type) != "Tensor" for each in required):
            continue
        with contextlib.suppress(RuntimeError):
            arguments = [sample.clone() for _ in required]
            result = op(*arguments)
            is_new = result is not arguments[0] or name.endswith("_")
            if isinstance(result, torch.Tensor) and is_new:
                yield op, len(required)


def test_every_pointwise_op_is_replayed_exactly():
    overloads = list(pointwise_overloads())
    assert len(overloads) > 150
    for op, arity in overloads:
        assert_replayed(
            str(op),
            lambda x, op=op, arity=arity: op(*(x.detach() * (i + 1) for i in range(arity))),
            "cpu",
        )


RANDOM_OPS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "rand_like": lambda x: x * torch.rand_like(x),
    "normal": lambda x: torch.normal(x, 1.0) + x,
    "uniform_": lambda x: x + (x.detach() * 2).uniform_(),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
}


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_random_op_keeps_its_numbers_and_the_generator_ends_the_same(name, device):
    def program(context):
        x = leaf(device, *SHAPE)
        with context:
            loss = finish(RANDOM_OPS[name](x * 2) * 3, x * 4)
        loss.backward()
        return [x.grad, torch.get_rng_state(), torch.rand(4, device=device)]

    assert_recomputed_as_plain(program, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_is_replayed_though_the_generator_has_been_seeded_anew(dtype, device):
    if device == "cpu" and not torch.backends.mkl.is_available():
        pytest.skip("the CPU's dropout is replayed only with MKL")

    def program(context):
        x = leaf(device, *SHAPE, dtype=dtype)
        with context:
            source = anchor(x)
            loss = finish(source, *(F.dropout(source.mT, 0.3) for _ in range(4)))
            del source
        torch.manual_seed(7)
        loss.backward()
        return [x.grad, torch.rand(4, device=device)]

    # An accelerator's first call shows how many numbers one takes.
    result_bytes = torch.Size(SHAPE).numel() * dtype.itemsize
    assert_recomputed_as_plain(program, device, at_least_bytes=3 * result_bytes + 1)


def test_dropout_is_right_while_another_thread_draws_in_the_forward_pass(device):
    x = torch.ones(1 << 16, device=device, requires_grad=True)
    is_over = threading.Event()

    def draw():
        while not is_over.is_set():
            torch.rand(8, device=device)

    with ThreadPoolExecutor(1) as pool, dropping_budget(device):
        total = F.dropout(x, 0.5)
        pool.submit(draw)
        try:
            total = total + sum(F.dropout(x, 0.5) for _ in range(100))
        finally:
            is_over.set()
    total.sum().backward()
    assert torch.equal(x.grad, total)


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
@pytest.mark.parametrize("channels", [8, 2000])
def test_running_statistics_are_updated_once_and_may_be_read_before(norm, channels, device):
    def program(context):
        layer = norm(channels, affine=True, track_running_stats=True).to(device)
        x = leaf(device, 3, channels, 4)
        with context:
            loss = finish(x - layer.running_mean[:, None])
            loss = loss + finish(layer(x * 2)) + finish(layer(x * 3))
        loss.backward()
        return [x.grad, layer.weight.grad, *layer.buffers()]

    assert_recomputed_as_plain(program, device)


@pytest.mark.parametrize("saves", [True, False])
def test_chain_of_3000_steps_takes_linear_work(saves, device):
    def program(context):
        x = leaf(device, 1100)
        with context:
            hidden = x * 2
            for _ in range(3000):
                hidden = hidden.sin() if saves else hidden * 1.0001
            loss = finish(hidden, x * 3)
            del hidden
        loss.backward()
        return [x.grad]

    nbytes = 1100 * 4
    budget = assert_recomputed_as_plain(program, device, 1500 * nbytes if saves else nbytes)
    assert budget.stats.bytes_recomputed <= 2 * 3000 * nbytes


@contextlib.contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def more_threads():
    return changed(torch.set_num_threads, torch.get_num_threads() + 1, torch.get_num_threads())


def rounding_upward():
    upward = {"x86_64": 0x800}.get(platform.machine(), 0x400000)
    return changed(ctypes.CDLL(ctypes.util.find_library("m")).fesetround, upward, 0)


def flag(backend, name):
    usual = getattr(backend, name)
    return changed(lambda value: setattr(backend, name, value), not usual, usual)


SETTINGS = {
    "set_num_threads": more_threads,
    "set_flush_denormal": lambda: changed(torch.set_flush_denormal, True, False),
    "rounding mode": rounding_upward,
    "set_default_dtype": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "mkldnn": lambda: flag(torch.backends.mkldnn, "enabled"),
    "precision": lambda: changed(torch.set_float32_matmul_precision, "medium", "highest"),
    "deterministic": lambda: changed(torch._C._set_deterministic_algorithms, True, False),
    "cudnn": lambda: flag(torch.backends.cudnn, "benchmark"),
}


def current_settings():
    backends = torch.backends
    return [
        *(torch.get_num_threads(), torch.get_default_dtype(), (torch.tensor(1e-39) * 1).item()),
        *(
            (torch.ones(()) / 3 * 1e-3 + 1).item(),
            backends.mkldnn.enabled,
            backends.cudnn.benchmark,
        ),
        *(torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()),
    ]


@pytest.mark.parametrize("around", ["the block", "a part of the block", "backward"])
@pytest.mark.parametrize("name", SETTINGS)
def test_replay_uses_the_forward_passs_settings_and_leaves_backwards_alone(name, around):
    def setting(place):
        return SETTINGS[name]() if place == around else contextlib.nullcontext()

    def program(context):
        x, kernel = leaf("cpu", 200, 200), leaf("cpu", 8, 8, 3, 3)
        with setting("the block"), context:
            with setting("a part of the block"):
                tiny, thirds = x * 1e-39, (x > 0) / 3
                results = F.gelu(x @ x), F.conv2d(x.view(2, 8, 50, 50), kernel), x.sum(0) + x
            loss = finish(tiny * 1e38, x + thirds, *results)
            del tiny, thirds, results
        with setting("backward"):
            before = current_settings()
            found = torch.autograd.grad(loss, [x, kernel])
            assert current_settings() == before
        return found

    assert_recomputed_as_plain(program, "cpu", 4 * 200 * 200 * 4)


def test_unaligned_weight_gives_the_same_bits_after_it_was_overwritten():
    def program(context):
        x = leaf("cpu", 4, 333)
        weight = like(x, 333 * 65 + 1)[1:].view(65, 333)
        with context:
            loss = finish(x[:, :65] + x.detach() @ weight.t())
            weight.zero_()
        return torch.autograd.grad(loss, x)

    assert_recomputed_as_plain(program, "cpu")
