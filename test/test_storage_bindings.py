"""The native functions behave as Python functions do, and leak nothing."""

import copy
import inspect
import pickle
import pydoc
from unittest import mock

import pytest
import torch

import torch_storage_ext as tse
from support import run_code

UNARY = [tse.storage_use_count, tse.storage_id, tse.data_ptr, tse.const_data_ptr]
FUNCTIONS = [*UNARY, tse.unsafe_set_storage_, tse.pointer_table]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_help_shows_the_signature_and_the_docstring(function):
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert f"{function.__name__}(" in text
    assert f"{next(iter(inspect.signature(function).parameters))}: " in text
    assert function.__doc__.splitlines()[0] in text
    assert function.__name__ in repr(function)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_pickle_and_copy_give_the_same_function(function):
    assert pickle.loads(pickle.dumps(function)) is function
    assert copy.deepcopy(function) is function


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_parameter_of_the_signature_works_as_a_keyword(function):
    x = torch.ones(1)
    values = {"x": x, "tensor": x, "source": x, "tensors": [x]}
    parameters = inspect.signature(function).parameters.values()
    keywords = {p.name: values.get(p.name, p.default) for p in reversed(parameters)}
    assert function(**keywords) == function(
        *[values[p.name] for p in parameters if p.name in values]
    )


def test_keywords_are_bound_by_name_and_not_by_order():
    tensor = tse.unsafe_set_storage_(source=torch.ones(1), tensor=torch.zeros(1))
    assert tensor.item() == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tse.data_ptr(), r"data_ptr\(\) missing required argument 'x'"),
        (lambda x: tse.data_ptr(x, x), r"takes 1 positional argument\(s\) but 2 were given"),
        (lambda x: tse.data_ptr(x, x=x), "multiple values for argument 'x'"),
        (lambda x: tse.data_ptr(y=x), "unexpected keyword argument 'y'"),
        (lambda x: tse.unsafe_set_storage_(source=x), "missing required argument 'tensor'"),
        (lambda x: tse.unsafe_set_storage_(x.untyped_storage(), x), "tensor must be a Tensor"),
        (lambda x: tse.unsafe_set_storage_(x, None), "source must be .* not NoneType"),
        (lambda x: tse.pointer_table([x], torch.int64), "takes 1 positional"),
        (lambda x: type(tse.data_ptr)(), "cannot create"),
    ],
)
def test_a_bad_call_is_a_type_error(call, message):
    with pytest.raises(TypeError, match=message):
        call(torch.ones(1))


@pytest.mark.parametrize("function", UNARY)
def test_a_cdata_integer_is_a_type_error(function):
    x = torch.ones(1)
    with pytest.raises(TypeError, match="a _cdata integer can outlive its storage"):
        function(x.untyped_storage()._cdata)


@pytest.mark.parametrize("function", UNARY)
@pytest.mark.parametrize("claimed", [torch.Tensor, torch.UntypedStorage])
def test_an_object_that_only_claims_the_class_is_a_type_error(function, claimed):
    with pytest.raises(TypeError, match="not Mock"):
        function(mock.Mock(spec=claimed))


def test_many_calls_leak_no_reference_or_memory():
    run_code(
        """
        import itertools
        import torch, torch_storage_ext as tse
        from leak_check import CALLS, FAILING_CALLS, assert_calls_leak_nothing
        from torch_storage_ext import _C

        x, y, meta = torch.ones(4), torch.ones(4), torch.ones(4, device="meta")
        storage, pair, bad = x.untyped_storage(), [x, y], object()
        sources = itertools.cycle([storage, y.untyped_storage()])
        target = torch.ones(4)
        watched = [x, y, meta, storage, pair, bad, target, torch.int64, torch.int32]
        unary = [
            tse.storage_use_count, tse.storage_id, tse.data_ptr, tse.const_data_ptr,
            _C.describe_storage,
        ]
        succeeding = [
            *[lambda f=f: f(x) for f in unary],
            lambda: tse.data_ptr(x=storage),
            lambda: tse.storage_id(torch.UntypedStorage()),
            lambda: tse.unsafe_set_storage_(target, next(sources)),
            lambda: tse.pointer_table(pair, dtype=torch.int64, device="cpu"),
        ]
        failing = [
            *[lambda f=f: f(bad) for f in unary],
            lambda: tse.data_ptr(meta),
            lambda: tse.data_ptr(x, y=y),
            lambda: tse.unsafe_set_storage_(target, meta),
            lambda: tse.pointer_table([x, meta]),
            lambda: tse.pointer_table(pair, dtype=torch.int32),
            lambda: tse.pointer_table(pair, device=bad),
            lambda: tse.pointer_table(bad),
        ]
        assert_calls_leak_nothing(succeeding, CALLS, watched)
        assert_calls_leak_nothing(failing, FAILING_CALLS, watched, failing=True)
        assert [tse.storage_use_count(tensor) for tensor in pair] == [1, 2]  # y has `target`.
    """,
        timeout=None,
    )
