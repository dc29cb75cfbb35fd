"""WrapperTensor in eager mode: it does what a plain tensor does."""

import copy
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import torch_storage_ext as tse
from subclass.kinds import Book, Mine, aliases, layout, scaled, values
from support import run_code


def models():
    """Two equal models, of which the second has its parameters wrapped."""
    plain = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2))
    wrapped = copy.deepcopy(plain)
    for module in wrapped:
        for name, parameter in module.named_parameters():
            setattr(module, name, nn.Parameter(Mine(parameter.detach())))
    return plain, wrapped


def test_it_wraps_the_very_memory(device):
    t = torch.arange(12.0, device=device).view(3, 4)[1:, ::2]
    w = Mine(t)
    assert w.inner.is_set_to(t)
    assert (layout(w), w.dtype, w.device) == (layout(t), t.dtype, t.device)
    assert type(w + 1) is Mine
    assert (w + 1).tolist() == (t + 1).tolist()


def test_wrappers_alias_exactly_when_their_inner_tensors_do():
    t = torch.ones(4)
    assert aliases(a := Mine(t), Mine(t[2:]))
    assert not aliases(a, Mine(t.clone()))
    assert tse.shares_memory(a, t)
    assert tse.storage_use_count(t) == 2  # The other owner is the inner tensor.


def test_set_takes_another_wrappers_storage():
    w = Mine(torch.arange(4.0))
    window = Mine(torch.empty(0)).set_(w.untyped_storage(), 1, [2], [1])
    assert aliases(window, w)
    assert values(window) == [1, 2]


def test_dropping_it_frees_the_inner_tensor_without_the_cycle_collector():
    w = Mine(torch.ones(4)).add_(1)[1:]
    storage, shadow = weakref.ref(w.inner.untyped_storage()), weakref.ref(w.untyped_storage())
    gc.disable()
    try:
        del w
        assert (storage(), shadow()) == (None, None)
    finally:
        gc.enable()


def test_threads_may_wrap_and_drop_the_same_tensor():
    t, agreed = torch.ones(4), []
    threads = [
        threading.Thread(
            target=lambda: agreed.extend(aliases(Mine(t), Mine(t)[1:]) for _ in range(500))
        )
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 2000


def test_gradients_flow_into_and_out_of_a_wrapper():
    def cube(t):
        return (Mine(t) ** 3).unwrap()

    t = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(cube, t)
    assert torch.autograd.gradgradcheck(cube, t)
    Mine(t).sum().backward()
    assert type(t.grad) is torch.Tensor


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (lambda t: t, lambda saved: Mine(saved).add_(1)),
        (lambda t: Mine(t) * 1, lambda saved: saved.unwrap().add_(1)),
    ],
)
def test_autograd_sees_a_write_from_the_other_side_of_the_wrapper(make, write):
    saved = make(torch.ones(2, requires_grad=True) * 1)
    loss = saved.sin().sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_requires_grad_makes_a_leaf():
    w = Mine(torch.ones(2, requires_grad=True), requires_grad=True)
    y = w * 2
    y[0].mul_(3)
    y.sum().backward()
    assert w.is_leaf
    assert values(w.grad) == [6, 2]


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.RMSprop, {}),
        (torch.optim.LBFGS, {"max_iter": 2}),
    ],
)
def test_training_gives_the_same_parameters(optimizer, options):
    plain, wrapped = models()
    x = torch.randn(5, 3)
    for model in (plain, wrapped):
        stepper = optimizer(model.parameters(), lr=0.1, **options)

        def closure(model=model):
            model.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return loss.detach()

        for _ in range(3):
            stepper.step(closure)
    for expected, actual in zip(plain.parameters(), wrapped.parameters(), strict=True):
        assert type(actual) is Mine
        assert isinstance(actual, nn.Parameter)
        torch.testing.assert_close(actual.inner, expected.detach())


@pytest.mark.parametrize("target", [torch.float64, "meta"])
def test_module_to_converts_parameters_and_gradients(target):
    _, model = models()
    model(torch.ones(3)).sum().backward()
    weight, expected = model[0].weight, torch.ones(1).to(target)
    assert model.to(target)[0].weight is weight
    for w in (weight, weight.grad):
        for t in (w, w.inner):
            assert (t.dtype, t.device) == (expected.dtype, expected.device)


def test_module_to_moves_parameters_to_each_device(device):
    plain, model = models()
    x = torch.ones(3)
    torch.testing.assert_close(model.to(device)(x.to(device)).inner.cpu(), plain(x))


def test_a_module_can_be_copied_shared_and_loaded():
    plain, model = models()
    twin = copy.deepcopy(model).share_memory()
    assert isinstance(twin[0].weight, nn.Parameter)
    assert twin[0].weight.inner.is_shared()
    nn.init.zeros_(twin[0].weight)
    twin.load_state_dict(plain.state_dict())
    plain.load_state_dict(model.state_dict())
    assert values(twin[0].weight) == values(model[0].weight) == plain[0].weight.tolist()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_model_gives_the_same_output_in_other_modes(mode):
    plain, model = models()
    x = torch.randn(2, 5, 3)
    with mode():
        torch.testing.assert_close(model(x).inner, plain(x).detach())


def test_function_transforms_and_forward_mode_work():
    t = torch.randn(2, 3)
    w = Mine(t)
    torch.testing.assert_close(torch.vmap(torch.sum)(w).inner, t.sum(1))
    torch.testing.assert_close(torch.func.grad(lambda x: x.sin().sum())(w).inner, t.cos())
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(w, torch.ones_like(w)).sin()
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual)[1].inner, t.cos())


@pytest.mark.parametrize(
    "program",
    [
        lambda z: z.conj() @ z,
        lambda z: z.conj().mul_(z),
        lambda z: z.conj().imag + 1,
        lambda z: z.conj().imag.add_(1),
        lambda z: torch.linalg.pinv(z.mH),
        lambda z: torch.linalg.solve(z, z.conj(), left=False) + 1,
    ],
)
@pytest.mark.parametrize("lazy", [False, True])
def test_conjugate_and_negative_bits_are_honoured(program, lazy):
    z = torch.randn(3, 3, dtype=torch.complex64)
    plain, inner = (z.clone().conj() if lazy else z.clone() for _ in range(2))
    torch.testing.assert_close(program(Mine(inner)).inner, program(plain))
    torch.testing.assert_close(inner, plain)


class Conjugated(tse.WrapperTensor):
    def decode(self):
        return self.inner.conj() * 1


def overriding_pinv():
    cls = type("Overriding", (Mine,), {})
    op = torch.ops.aten.linalg_pinv
    cls.implements(op)(lambda func, w, **options: func(w.inner, **options))
    return cls


@pytest.mark.parametrize("wrap", [Book, overriding_pinv(), lambda z: Conjugated(z.conj_physical())])
def test_lazy_conjugation_works_in_the_code_of_a_class(wrap):
    z = torch.randn(3, 3, dtype=torch.complex64)
    result = torch.linalg.pinv(wrap(z))
    torch.testing.assert_close(torch.tensor(values(result)), torch.linalg.pinv(z))


def test_assigning_a_plain_tensor_as_data_wraps_it():
    w, t = nn.Parameter(Mine(torch.zeros(2))), torch.ones(3, dtype=torch.float64)
    w.data = t
    w.data.add_(1)
    assert (w.shape, w.dtype, w._version, t.tolist()) == ((3,), torch.float64, 0, [2, 2, 2])
    assert isinstance(w, nn.Parameter)


def test_values_can_be_read_in_the_usual_ways():
    w = Mine(torch.tensor([0.5, 2.0]))
    assert w.tolist() == np.asarray(w).tolist() == [x.item() for x in w] == [0.5, 2.0]
    assert f"{w[0]:.2f} {w}" == "0.50 Mine(tensor([0.5000, 2.0000]))"
    w.numpy()[0] = 1
    assert values(w) == [1, 2]
    assert repr(w.requires_grad_()) == "Mine(tensor([1., 2.]), requires_grad=True)"
    assert "grad_fn=<NegBackward0>" in repr(-w)
    with pytest.raises(RuntimeError, match="requires grad"):
        w.numpy()


def test_another_process_writes_to_a_shared_wrapper():
    run_code("""
        import torch
        from subclass.kinds import Mine

        def add_one(queue):
            queue.get().add_(1)

        context = torch.multiprocessing.get_context("fork")
        queue = context.SimpleQueue()
        child = context.Process(target=add_one, args=(queue,))
        child.start()  # Before the tensor exists, so that it has to travel.
        w = Mine(torch.zeros(4)).share_memory_()
        queue.put(w[2:])
        child.join()
        assert w.tolist() == [0, 0, 1, 1]
    """)


def test_it_imports_and_runs_without_dynamo():
    run_code("""
        import copy, sys, torch, torch_storage_ext as tse

        class Mine(tse.WrapperTensor):
            pass

        copy.deepcopy(Mine(torch.ones(2, 2)).t_()[0] + 1)
        assert "torch._dynamo" not in sys.modules
    """)


def test_it_mixes_with_plain_tensors_and_other_wrappers():
    class Other(tse.WrapperTensor):
        pass

    class Child(Mine):
        pass

    t = torch.ones(2)
    assert t.add_(Mine(torch.ones(2))) is t
    assert repr(Mine(t) + Other(t)) == "Mine(Other(tensor([4., 4.])))"
    assert repr(Mine(t) + Child(t)) == "Child(tensor([4., 4.]))"
    assert (
        repr(Mine(t) + scaled(2)) == repr(scaled(2) + Mine(t)) == "Mine(tensor([2.0000, 2.5000]))"
    )
    nested = Mine(Other(torch.ones(2, 3)))
    assert nested.t_().shape == nested.inner.shape == (3, 2)


def test_results_that_are_not_dense_come_back_plain():
    assert type(Mine(torch.eye(2)).to_sparse()) is torch.Tensor
