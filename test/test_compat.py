"""The drop-in modules, against the interfaces that they replace."""

import contextlib
import copy
import functools
import inspect
import pickle
import threading
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from offload_support import assert_same_as_plain, gradients, leaf
from torch_storage_ext.compat import torchtune, trl

FACTORIES = {
    "torchtune": functools.partial(
        torchtune.get_act_offloading_ctx_manager, enable_activation_offloading=True
    ),
    "trl": trl.get_act_offloading_ctx_manager,
}
each_module = pytest.mark.parametrize("module", [torchtune, trl])
UNIT = 32 * 64 * 4
ADDED_PARAMETERS = [
    ("directory", inspect.Parameter.KEYWORD_ONLY, None),
    ("keep_bytes", inspect.Parameter.KEYWORD_ONLY, 0),
    ("host_bytes", inspect.Parameter.KEYWORD_ONLY, None),
]


@pytest.fixture(params=FACTORIES)
def factory(request, tmp_path):
    """Beside an accelerator, the CPU's activations leave only if there is a directory."""
    return functools.partial(FACTORIES[request.param], directory=tmp_path)


class Model(nn.Module):
    def __init__(self, head="output"):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        self.head_name = head
        self.add_module(head, nn.Linear(64, 10))

    def forward(self, x):
        return getattr(self, self.head_name)(self.body(x)).sum()


def step(context, model, device):
    x = leaf(device, 32, 64)
    with context:
        loss = model(x)
    context.synchronize()
    loss.backward()
    return gradients(model)


def is_spared(module, offloader):
    before = offloader.stats.bytes_kept["paused"]
    with offloader:
        module(leaf("cpu", 32, 64) + 1)
    return offloader.stats.bytes_kept["paused"] > before


def hook_count(model):
    return sum(len(each._forward_pre_hooks) + len(each._forward_hooks) for each in model.modules())


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", trl.__all__)
def test_trl_signature_is_the_installed_one(name):
    from trl.models import activation_offloading

    added = [] if name == "NoOpManager" else ADDED_PARAMETERS
    theirs = parameters(getattr(activation_offloading, name))
    assert parameters(getattr(trl, name)) == theirs + added


def test_torchtune_signatures_are_its_last_ones():
    def offloader(
        use_pin_memory=True, use_streams=True, max_fwd_stash_size=5, min_offload_size=1024
    ): ...
    def factory(model, enable_activation_offloading, use_streams=True): ...

    assert parameters(torchtune.OffloadActivations) == parameters(offloader) + ADDED_PARAMETERS
    ours = parameters(torchtune.get_act_offloading_ctx_manager)
    assert ours == parameters(factory) + ADDED_PARAMETERS


@each_module
def test_stash_size_is_checked_only_with_streams(module):
    with pytest.raises(ValueError, match=r"^max_fwd_stash_size should be at least 1 but is 0$"):
        module.OffloadActivations(max_fwd_stash_size=0)
    assert not module.OffloadActivations(use_streams=False, max_fwd_stash_size=0).use_streams


@each_module
@pytest.mark.parametrize("flags", [(True, True), (False, True), (True, False), (False, False)])
def test_gradients_are_plain_autograds(module, flags, device, tmp_path):
    offloader = module.OffloadActivations(*flags, directory=tmp_path)
    assert_same_as_plain(lambda context: step(context, Model().to(device), device), offloader)
    assert offloader.stats.bytes_offloaded == 4 * UNIT


@each_module
def test_min_offload_size_is_in_bytes(module, device, tmp_path):
    offloader = module.OffloadActivations(min_offload_size=UNIT + 1, directory=tmp_path)
    step(offloader, Model().to(device), device)
    assert offloader.stats.bytes_offloaded == 0


def test_added_settings_reach_the_offloader(factory, device, tmp_path):
    model = Model().to(device)
    offloader = factory(model, keep_bytes=UNIT, host_bytes=0)
    step(offloader, model, device)
    assert offloader.stats.bytes_offloaded == offloader.stats.bytes_to_disk == 2 * UNIT
    with pytest.raises(FileNotFoundError, match="absent"):
        factory(model, directory=tmp_path / "absent")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_of_an_offloader_is_a_fresh_one_with_the_same_settings(factory, clone):
    model = Model()
    offloader = factory(model, use_streams=False, keep_bytes=UNIT)
    step(offloader, model, "cpu")
    with offloader:
        fresh = clone(offloader)
    assert (type(fresh), fresh.use_streams) == (type(offloader), False)
    assert fresh.stats.bytes_offloaded == 0
    step(fresh, model, "cpu")
    assert fresh.stats.bytes_offloaded == offloader.stats.bytes_offloaded == 2 * UNIT


@pytest.mark.parametrize("head", ["output", "lm_head"])
def test_factory_exempts_the_head_without_stacking_hooks(factory, head, device):
    model = Model(head).to(device)
    offloaders = [factory(model), factory(model)]
    with offloaders[0], offloaders[1]:
        assert hook_count(model) == 2
    for offloader in offloaders:
        step(offloader, model, device)
        assert offloader.stats.bytes_offloaded == 3 * UNIT


def test_tied_head_is_exempt_through_its_linear(factory):
    model = nn.Module()
    model.output = types.SimpleNamespace(linear=nn.Linear(64, 10))
    assert is_spared(model.output.linear, factory(model))


def test_trl_factory_sees_through_wrappers_and_exempts_liger_modules(tmp_path):
    wrapper = nn.ModuleDict({"module": Model()})
    wrapper.module.liger_loss = nn.Linear(64, 10)
    offloader = trl.get_act_offloading_ctx_manager(wrapper, directory=tmp_path)
    offloader.update_model_params(wrapper)
    assert is_spared(wrapper.module.output, offloader)
    assert is_spared(wrapper.module.liger_loss, offloader)
    assert not is_spared(wrapper.module.body, offloader)


def test_head_that_is_found_inside_a_block_is_exempt_at_once(factory):
    model = Model()
    with factory(Model()):
        assert is_spared(model.output, factory(model))
    assert hook_count(model) == 0


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Newer torch deprecates it.
def test_model_is_unchanged_outside_a_block(factory):
    model = nn.Sequential()
    model.add_module("body", nn.Linear(64, 64))
    model.add_module("output", nn.Linear(64, 10))
    attributes = set(vars(model.output))
    offloader = factory(model)
    assert is_spared(model.output, offloader)
    assert set(vars(model.output)) == attributes
    assert b"torch_storage_ext" not in pickle.dumps(model)
    scripted = torch.jit._script.script(model)  # No longer public in 2.16.
    x = torch.randn(2, 64)
    with factory(scripted):
        assert torch.equal(scripted(x), model(x))


def test_exempt_head_is_not_kept_alive(factory):
    model = Model()
    head = weakref.ref(model.output)
    with factory(model):
        del model
        assert head() is None


def test_head_stays_exempt_when_another_thread_leaves_its_block(factory):
    model = Model()
    offloader = factory(model)
    with offloader:
        other = threading.Thread(target=step, args=(factory(model), model, "cpu"))
        other.start()
        other.join()
        model.output(leaf("cpu", 32, 64) + 1)
    assert offloader.stats.bytes_kept["paused"] == UNIT
    assert hook_count(model) == 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_error_in_the_head_leaves_no_pause_and_no_hook(factory, error):
    model = Model()
    offloader = factory(model)
    with mock.patch.object(model.output, "forward", side_effect=error), pytest.raises(error):
        step(offloader, model, "cpu")
    assert hook_count(model) == 0
    with pytest.raises(RuntimeError, match="not inside the block"):
        offloader.paused().__exit__(None, None, None)
    before = offloader.stats.bytes_offloaded
    step(offloader, model, "cpu")
    assert offloader.stats.bytes_offloaded == before + 3 * UNIT


def test_exempt_model_compiles_once_for_all_blocks(factory):
    torch.compiler.reset()
    model, counter = Model(), CompileCounterWithBackend("aot_eager")
    offloader = factory(model)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(3):
        step(offloader, compiled, "cpu")
    assert counter.frame_count == 1
    assert offloader.stats.bytes_offloaded > 0


def test_missing_head_is_logged_unless_silenced(caplog):
    trl.get_act_offloading_ctx_manager(nn.Linear(1, 1), warn_if_no_head=False)
    assert caplog.text == ""
    for factory in FACTORIES.values():
        factory(nn.Linear(1, 1))
    assert caplog.text.count("no output head was detected in Linear") == 2


def test_disabled_torchtune_factory_gives_a_null_context():
    context = torchtune.get_act_offloading_ctx_manager(Model(), False)
    assert isinstance(context, contextlib.nullcontext)


@each_module
def test_no_op_manager_keeps_tensors_and_the_in_place_check(module, device, tmp_path):
    with module.OffloadActivations(directory=tmp_path) as offloader, module.NoOpManager():
        loss = leaf(device, 1000).exp().add_(1).sum()
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
