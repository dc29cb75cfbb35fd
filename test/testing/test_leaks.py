import copy
import gc
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support import run_code
from testing.planted import Boxed, Int4
from torch_storage_ext.testing import LeakGuard, assert_no_storage_leak


def leak_report(work, **options):
    """The error for what `work()` returns or leaves behind."""
    kept = []
    with pytest.raises(AssertionError) as error, assert_no_storage_leak(**options):
        kept.append(work())
    return str(error.value)


def test_leak_is_reported_with_size_op_and_source_line(device):
    x = torch.ones(256, device=device)

    def work():
        return (x + 1).sin()[1:]

    assert leak_report(work).splitlines() == [
        "1 storage of 1024 bytes outlived the block:",
        f"  1024 bytes from aten.sin.default at {__file__}:{work.__code__.co_firstlineno + 1}",
        "      return (x + 1).sin()[1:]",
    ]


class Caching(Int4):
    cache = None

    def decode(self):
        Caching.cache = super().decode()
        return Caching.cache


@pytest.fixture(autouse=True)
def empty_cache():
    yield
    Caching.cache = None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", [F.linear, torch.mm, torch.add])
def test_what_a_subclass_keeps_inside_an_op_is_a_leak(device, use, mode):
    x = torch.ones(32, 32, device=device)
    sound, caching = Int4.quantize(x), Caching.quantize(x)
    with mode(), assert_no_storage_leak() as guard:
        use(x, sound)
    assert isinstance(guard, LeakGuard)
    with mode():
        report = leak_report(lambda: use(x, caching).shape)
    assert "1 storage of 4096 bytes" in report
    assert "(codes - 8) * self.scales" in report


def test_nested_guards_both_see_into_a_subclass_in_backward():
    x = torch.ones(32, 32, requires_grad=True)
    weight = Caching.quantize(x.detach())
    loss = (x @ weight).sum()

    def work():
        assert "4096 bytes" in leak_report(lambda: len(torch.autograd.grad(loss, x, None, True)))

    assert "4096 bytes" in leak_report(work)


def test_fake_tensors_work_inside_the_first_block_of_a_process():
    # The first guard of a process runs a probe, which the other tests' guards would have done.
    run_code("""
        import torch
        from torch._subclasses import FakeTensorMode
        from torch_storage_ext.testing import assert_no_storage_leak

        with FakeTensorMode(), assert_no_storage_leak():
            assert torch.ones(2, 3).t().sin().shape == (3, 2)
    """)


def test_temporaries_and_uses_of_older_storages_are_no_leak(device):
    x = torch.ones(4, device=device, requires_grad=True)
    x.sum().backward()
    out = torch.empty(4, device=device)
    with assert_no_storage_leak():
        x.exp().sum().backward()
        torch.sin(x.detach(), out=out)
        copy.deepcopy(x)
        views = [x[1:], x.grad.view(2, 2), out.untyped_storage(), torch.empty(0)]
    assert len(views) == 4


def test_what_an_older_graph_saved_is_no_leak():
    x = torch.ones(4, requires_grad=True)
    loss = (x * 2).sin().exp().sum()
    with assert_no_storage_leak(allow=x):
        loss.backward(retain_graph=True)


def test_reference_cycle_is_a_leak_however_busy_the_collector():
    def work():
        cycle = [torch.ones(8)]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(100_000)]

    assert "32 bytes, held by a reference cycle, from aten.ones" in leak_report(work)
    assert gc.isenabled()


def test_pack_hook_that_holds_its_output_is_a_leak_and_one_that_detaches_is_not():
    x = torch.ones(8, requires_grad=True)

    def forward(pack):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            x.exp()

    assert "from aten.exp.default" in leak_report(lambda: forward(lambda saved: saved))
    with assert_no_storage_leak():
        forward(torch.Tensor.detach)


def test_storage_that_only_a_graph_holds_is_a_leak():
    x = torch.ones(8, requires_grad=True)
    expected = r"1 storage of 32 bytes.*\n.*aten\.mul"
    with pytest.raises(AssertionError, match=expected), assert_no_storage_leak() as guard:  # noqa: PT012
        loss = (x * 2).sin().sum()
        guard.allow(loss)


def test_allowing_a_result_does_not_keep_its_graph():
    x = torch.ones(8, requires_grad=True)
    with assert_no_storage_leak() as guard:
        guard.allow((x * 2).sin().sum())


def test_training_step_may_keep_gradients_and_optimizer_state(device):
    def trainer():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
        optimizer = torch.optim.Adam(model.parameters())

        def step():
            model(torch.randn(3, 4, device=device)).sum().backward()
            optimizer.step()

        return model, optimizer, step

    model, optimizer, step = trainer()
    with assert_no_storage_leak(allow=[model, optimizer]):
        step()
    model, optimizer, step = trainer()
    report = leak_report(step, allow=model)
    assert "aten.zeros_like" in report
    assert "backward" not in report


def test_allowed_container_is_read_at_the_end():
    cache = {}
    with assert_no_storage_leak(allow=cache):
        cache["mask"] = [torch.ones(4)]


def test_allowed_container_may_contain_itself():
    tree = {"children": []}
    with assert_no_storage_leak(allow=tree):
        tree["children"].append({"parent": tree, "value": torch.ones(4)})


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([1.0, 2.0, 3.0]),
        lambda: torch.from_numpy(np.zeros(3, np.float32)),
        lambda: copy.deepcopy(torch.ones(3)),
        lambda: pickle.loads(pickle.dumps(torch.ones(3))),
        lambda: Boxed(torch.ones(3)) + 1,
        lambda: torch.ones(3).to_sparse(),
        lambda: torch.ones(3).untyped_storage(),
        lambda: torch.empty(0).resize_(3),
    ],
)
def test_each_way_of_making_a_storage_is_seen(make):
    assert "\n  12 bytes from aten." in leak_report(make)


@pytest.mark.parametrize("inference_mode", [False, True])
def test_attaching_a_storage_is_a_leak_only_if_it_is_new(inference_mode):
    def attach(storage):
        with torch.inference_mode(inference_mode):
            return torch.empty(0).set_(storage, 0, (2,), (1,))

    older = torch.ones(2)
    with assert_no_storage_leak():
        alias = attach(older.untyped_storage())
    assert alias.is_set_to(older)
    assert "8 bytes from aten.set_" in leak_report(lambda: attach(torch.UntypedStorage(8)))


def test_compiled_code_and_inference_mode_run_inside_the_block():
    double = torch.compile(lambda x: x * 2, backend="aot_eager", fullgraph=True)
    x = torch.ones(4)
    double(x)
    with assert_no_storage_leak():
        double(x)
        with torch.inference_mode():
            x.reshape(2, 2).softmax(0)
    assert "16 bytes from aten.mul" in leak_report(lambda: double(x))


def test_early_leak_is_remembered_through_many_temporaries():
    def work():
        early = torch.zeros(2)
        for _ in range(3000):
            torch.ones(1)
        return early

    report = leak_report(work)
    assert "1 storage of 8 bytes outlived the block:\n  8 bytes from aten.zeros" in report


def test_blocks_nest():
    with assert_no_storage_leak():
        with assert_no_storage_leak() as inner:
            x = torch.ones(4)
            inner.allow(x)
        assert not gc.isenabled()
        del x


def test_error_in_the_block_is_not_masked():
    with pytest.raises(KeyError), assert_no_storage_leak():
        {}[torch.ones(1)]
    assert gc.isenabled()


def test_allow_refuses_what_cannot_hold_a_storage():
    with pytest.raises(TypeError, match="not str"):
        assert_no_storage_leak(allow="loss")
