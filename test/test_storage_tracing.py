"""The storage ops under compilers and tracers. See Note [Storage ops stay out of graphs].

The suite treats warnings as errors, so these tests also show that no graph break warns.
"""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_storage_ext as tse

OPS = torch.ops.torch_storage_ext
on_each_backend = pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])

PROGRAMS = {
    "storage_use_count": lambda x, y: x + tse.storage_use_count(x),
    "unsafe_set_storage_": lambda x, y: tse.unsafe_set_storage_(x, y) + 1,
    "data_ptr": lambda x, y: x + tse.data_ptr(x) % 7,
    "const_data_ptr": lambda x, y: x + tse.const_data_ptr(x) % 7,
    "pointer_table": lambda x, y: tse.pointer_table([x, y]),
    "ops.storage_use_count": lambda x, y: x + OPS.storage_use_count(x),
    "ops.unsafe_set_storage_": lambda x, y: OPS.unsafe_set_storage_(x, y) + 1,
    "ops.data_ptr": lambda x, y: x + OPS.data_ptr(x) % 7,
}


class Module(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x, y):
        return self.program(x, y)


def inputs():
    return torch.zeros(4), torch.ones(4)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@on_each_backend
def test_a_compiled_function_sees_the_live_count_of_a_local(ops, backend):
    def counts(x):
        local = torch.mm(x, x)
        alone = ops.storage_use_count(local)
        view = local[1:]
        with_view = ops.storage_use_count(local)
        return alone, with_view, view

    x = torch.ones(2, 2)
    assert torch.compile(counts, backend=backend)(x)[:2] == counts(x)[:2] == (1, 2)


@on_each_backend
def test_a_compiled_swap_aliases_and_a_compiled_address_is_the_real_one(ops, backend):
    def swap(x, source):
        local = torch.mm(x, x)
        ops.unsafe_set_storage_(local, source)
        return local, ops.data_ptr(local), torch.mm(local, x)

    compiled = torch.compile(swap, backend=backend)
    for source in (torch.randn(2, 2), torch.randn(2, 2)):
        local, address, product = compiled(torch.eye(2), source)
        assert address == local.data_ptr() == source.data_ptr()
        assert torch.equal(product, source)


@pytest.mark.parametrize(
    "call",
    [
        tse.storage_use_count,
        tse.storage_id,
        tse.data_ptr,
        tse.const_data_ptr,
        OPS.storage_use_count,
        OPS.data_ptr,
        lambda x: tse.unsafe_set_storage_(x, torch.ones(4)),
        lambda x: OPS.unsafe_set_storage_(x, torch.ones(4)),
        lambda x: tse.pointer_table([x]),
        lambda x: tse.shares_memory(x, x),
        tse.StorageContext().key,
    ],
)
def test_the_graph_breaks_and_nothing_recompiles(call):
    def program(x):
        local = x.sin()
        call(local)
        return local.cos()

    counter = CompileCounter()
    compiled = torch.compile(program, backend=counter)
    results = [compiled(torch.ones(4))]
    with torch._dynamo.config.patch(error_on_recompile=True):
        results += [compiled(torch.ones(4)) for _ in range(10)]
    assert counter.frame_count >= 2
    assert all(torch.equal(result, program(torch.ones(4))) for result in results)


@pytest.mark.parametrize("name", PROGRAMS)
def test_fullgraph_and_strict_export_fail(name):
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(PROGRAMS[name], backend="eager", fullgraph=True)(*inputs())
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.export.export(Module(PROGRAMS[name]), inputs(), strict=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "trace",
    [
        lambda program: torch.export.export(Module(program), inputs(), strict=False),
        lambda program: make_fx(program)(*inputs()),
        lambda program: make_fx(program, tracing_mode="symbolic")(*inputs()),
        lambda program: torch.jit._trace.trace(program, inputs()),  # No longer public in 2.16.
    ],
    ids=["export", "make_fx", "make_fx-symbolic", "jit"],
)
def test_a_tracer_that_runs_python_is_refused_by_name(name, trace):
    op = name.removeprefix("ops.")
    with pytest.raises(NotImplementedError, match=f"ext.{op} cannot be traced or exported"):
        trace(PROGRAMS[name])


def test_export_does_not_bake_in_the_address_of_a_real_constant():
    constant = torch.ones(4)
    module = Module(lambda x, y: x + tse.data_ptr(constant) % 7)
    with pytest.raises(NotImplementedError, match="cannot be traced"):
        torch.export.export(module, inputs(), strict=False)


def test_under_a_bare_fake_mode_the_functions_answer_and_the_ops_refuse():
    with FakeTensorMode():
        x = torch.ones(4)
        assert tse.storage_use_count(x) == 1
        with pytest.raises(NotImplementedError, match="cannot be traced"):
            OPS.storage_use_count(x)


def test_identity_is_right_and_quiet_in_a_compiled_function():
    def program(x):
        local = x.sin()
        even, odd = local[::2], local[1::2]
        groups = tse.alias_groups({0: local, 1: odd, 2: x})
        return tse.shares_memory(even, odd), groups, context.key(odd) == context.key(local)

    context = tse.StorageContext()
    compiled = torch.compile(program, backend="aot_eager")
    assert compiled(torch.ones(8)) == (False, [[0, 1]], True)
