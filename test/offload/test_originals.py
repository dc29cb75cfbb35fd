"""A saved tensor comes back as plain autograd gives it, whichever manager has saved it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from offload_support import Plain, Probe, assert_identical, gradients, leaf, offloader_for
from torch_storage_ext.compat import torchtune, trl

MANAGERS = {
    "budget that fits": lambda device, directory: tse.MemoryBudget(min_bytes=0),
    "least memory": lambda device, directory: tse.MemoryBudget(0, min_bytes=0, directory=directory),
    "offloader": offloader_for,
    "torchtune": lambda _, directory: torchtune.OffloadActivations(
        min_offload_size=0, directory=directory
    ),
    "trl": lambda _, directory: trl.OffloadActivations(min_offload_size=0, directory=directory),
}
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def gradient_of(context, device, function):
    x = leaf(device, 32, 16)
    with context:
        loss = function(x).sin().sum()
    context.synchronize()
    loss.backward()
    return [x.grad]


def under_both_checkpoints(context, device, function, make_arguments):
    return [
        gradient_of(
            context,
            device,
            lambda x, kind=kind: checkpoint(function, *make_arguments(x * 2), use_reentrant=kind),
        )
        for kind in (False, True)
    ]


@program
def encoder_with_checkpointed_attention(context, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device)
    for attention in (layer.self_attn for layer in model.layers):
        attention.forward = lambda *args, run=attention.forward, **kwargs: checkpoint(
            run, *args, use_reentrant=False, **kwargs
        )
    return gradient_of(context, device, lambda x: model(x[None] * 2)) + gradients(model)


@program
def region_that_compares_identities(context, device):
    def function(a, b):
        return (a * (2 if a is b else 3)).sin()

    return under_both_checkpoints(context, device, function, lambda h: (h, h))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            return (args[0].as_subclass(torch.Tensor) * 2).sin()
        return super().__torch_function__(func, types, args, kwargs)


@program
def region_that_is_given_a_subclass(context, device):
    return under_both_checkpoints(
        context, device, lambda h: torch.sin(h).cos(), lambda h: [h.as_subclass(Doubling)]
    )


def with_scale(tensor):
    tensor.scale = 3
    return tensor


@program
def region_that_reads_an_attribute(context, device):
    def function(h):
        return (h * getattr(h, "scale", 1)).sin()

    return under_both_checkpoints(context, device, function, lambda h: [with_scale(h)])


@program
def region_that_reaches_outside_its_view(context, device):
    def function(h):
        return (h * h.detach().as_strided(h.shape, h.stride(), 0)).sin()

    return under_both_checkpoints(context, device, function, lambda h: [h[16:]])


@program
def region_that_reads_the_base_of_its_view(context, device):
    def function(h):
        return (h * h._base[:16] * h._base.scale).sin()

    return gradient_of(
        context, device, lambda x: checkpoint(function, with_scale(x * 2)[16:], use_reentrant=False)
    )


class WritesItsOwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, None, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, _, weight = ctx.saved_tensors
        if hasattr(weight, "main_grad"):
            weight.main_grad += x.t() @ grad
        else:
            weight.grad = x.t() @ grad
        return grad @ weight.t() * getattr(weight, "scale", 1) * getattr(x, "scale", 1), None


@program
def backward_that_uses_attributes_of_its_weights(context, device):
    first, second = (nn.Parameter(torch.randn(16, 16).to(device)) for _ in range(2))
    with_scale(first).main_grad = torch.zeros_like(first)
    layer = WritesItsOwnGradient.apply
    found = gradient_of(context, device, lambda x: layer(with_scale(layer(x * 2, first)), second))
    return [*found, first.main_grad, second.grad]


class Scaled(TwoTensor):
    """Its products depend on an attribute that its `detach` does not pass on."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        scale = (
            max(getattr(each, "scale", 1) for each in args) if func.__name__ == "cos.default" else 1
        )
        plain = tree_map_only(Scaled, lambda each: each.a, args)
        result = func(*plain, **kwargs or {})
        return Scaled(*[result if scale == 1 else result * scale] * 2)


@program
def formula_on_a_subclass_with_an_attribute(context, device):
    x = Scaled(*[torch.randn(16).to(device)] * 2).requires_grad_()
    with context:
        y = with_scale(x * 2).sin()
    context.synchronize()
    y.backward(torch.ones_like(y))
    return [x.grad.a]


@program
def attributes_of_nodes(context, device):
    x, index = leaf(device, 32, 16), torch.arange(4).to(device)
    with context:
        hidden = with_scale(x * 2)
        identity, product, rows = id(hidden), hidden * x, x[index]
        del hidden
    context.synchronize()
    saved = product.grad_fn._saved_self
    assert (id(saved), saved.scale) == (identity, 3)
    assert product.grad_fn._saved_other is x
    assert rows.grad_fn._saved_indices[0] is index
    return [saved]


@program
def weak_reference_to_a_saved_tensor(context, device):
    with context:
        hidden = leaf(device, 32, 16) * 2
        reference, _loss = weakref.ref(hidden), hidden.sin().sum()
        del hidden
    context.synchronize()
    return [reference().clone()]


@program
def wrapper_with_an_attribute(context, device):
    seen = []
    with context:
        pair = with_scale(TwoTensor(*(leaf(device, 64).detach() for _ in range(2)))[1:])
        out = Probe.apply(leaf(device, 1), seen.append, pair)
        del pair
    context.synchronize()
    out.backward()
    return [seen[0].a * seen[0].scale, seen[0].b]


@pytest.mark.parametrize("manager", MANAGERS)
@pytest.mark.parametrize("run", PROGRAMS)
def test_program_matches_plain_autograd(run, manager, device, tmp_path):
    results = []
    for context in (Plain(), MANAGERS[manager](device, tmp_path)):
        torch.manual_seed(0)
        results.append(
            tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), run(context, device))
        )
    assert_identical(*results)
    if manager == "offloader" and run is not weak_reference_to_a_saved_tensor:
        assert context.stats.bytes_restored > 0


def test_manager_that_keeps_everything_gives_the_originals_too():
    x, seen = with_scale(leaf("cpu", 4)), []
    with trl.NoOpManager():
        out = Probe.apply(x, seen.append, x)
    out.sum().backward()
    assert seen[0] is x


def test_other_hooks_still_decide_what_comes_back(tmp_path):
    offloader, x, seen = offloader_for("cpu", tmp_path), leaf("cpu", 4), []
    hooks = offloader.pack_hook, lambda packed: offloader.unpack_hook(packed) * 2
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        out = Probe.apply(x, seen.append, x)
    out.sum().backward()
    assert_identical(seen[0], x * 2)


def test_tensor_found_on_the_heap_after_its_bytes_have_left_raises(tmp_path):
    with offloader_for("cpu", tmp_path) as offloader:
        _loss = (leaf("cpu", 7, 11) * 2).as_subclass(Doubling).cos().sum()
    offloader.synchronize()
    (found,) = (each for each in gc.get_objects() if type(each) is Doubling and each.dim() == 2)
    for use in (lambda: found + 1, lambda: copy.deepcopy(found.detach())):
        with pytest.raises(RuntimeError, match="only autograd holds this tensor"):
            use()


@pytest.mark.parametrize("name", MANAGERS)
def test_a_result_made_from_a_view_of_an_edited_base_dies_with_its_graph(name, device, tmp_path):
    with MANAGERS[name](device, tmp_path):
        base = leaf(device, 8, 8) + 0
        view = base.t()
        base.add_(1)
        result = view.exp()
    identity = weakref.ref(result)
    del result
    gc.collect()
    assert identity() is None
