"""What check_subclass makes of a class that raises."""

import pytest
import torch

from testing.planted import Boxed, aten, run_in_process
from torch_storage_ext import WrapperTensor
from torch_storage_ext.testing import check_subclass

RAISING = {  # What each op's override does, and whether that is a deliberate refusal.
    "mm": (lambda x: x.iner, False),
    "sin": (lambda x: x.inner + None, False),  # "unsupported operand"
    "cos": (lambda x: torch.ones(2) @ torch.ones(3), False),
    "tan": (lambda x: torch.ones(2, dtype=torch.int8).softmax(0), False),  # "not implemented for"
    "exp": (lambda x: throw(RuntimeError("the scale is missing")), False),
    "abs": (lambda x: throw(NotImplementedError), True),
    "neg": (lambda x: throw(ValueError("only matrices are supported")), True),
    "log": (lambda x: NotImplemented, True),
}


def throw(error):
    raise error


def test_only_a_deliberate_refusal_is_unsupported_and_any_other_exception_is_an_error():
    class Mine(Boxed):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return RAISING[func.overloadpacket.__name__.rstrip("_")][0](args[-1])

    report = check_subclass(Mine, ops=RAISING)
    refused = {op for op, (_, deliberate) in RAISING.items() if deliberate}
    assert set(report.unsupported) == refused
    assert {(f.op, f.kind) for f in report.findings} == {
        (op, "error") for op in RAISING.keys() - refused
    }


def test_repro_of_an_error_shows_where_the_class_raised():
    class Mine(WrapperTensor):
        pass

    @Mine.implements(aten.mm.default)
    def with_a_typo(func, a, b):
        return func(a, b.iner)

    finding = check_subclass(Mine, ops=["mm"]).findings[0]
    assert (finding.kind, finding.cause) == ("error", "the call raises AttributeError")
    with pytest.raises(AssertionError, match="no attribute 'iner'") as error:
        run_in_process(finding.repro)
    assert "in with_a_typo" in str(error.value.__cause__)
