"""check_subclass on classes that round their values, or take only some shapes."""

import pytest
import torch

from testing.planted import Int4, Rounded, SlopedInt4, SwappedInt4, aten, run_in_process
from torch_storage_ext import WrapperTensor
from torch_storage_ext.testing import check_subclass


def faults(report):
    return {(f.op, f.variant, f.kind) for f in report.findings}


@pytest.mark.parametrize("unwrap", [None, Rounded.read])
def test_rounding_of_a_lossy_class_is_no_finding_but_an_error_is(unwrap):
    report = check_subclass(Rounded, unwrap=unwrap, ops=["neg", "exp", "mm", "sum", "argmax"])
    assert report.values_unread == 0
    assert faults(report) == {("neg", "functional", "value")}


def test_inner_tensor_is_not_mistaken_for_the_values():
    class Scaled(WrapperTensor):
        def decode(self):
            return self.inner * 1.125

    report = check_subclass(lambda t: Scaled(t / 1.125), ops=["exp", "sin", "mm"])
    assert report.checked >= 6
    assert (report.findings, report.values_unread) == ([], 0)


def test_kernel_is_compared_with_the_op_on_decoded_values_and_not_excused_by_rounding():
    report = check_subclass(SlopedInt4.quantize, ops=["mm", "neg", "add"])
    assert faults(report) == {("mm", "weight", "value"), ("neg", "functional", "value")}
    for finding in report.findings:
        assert "float32[32, 32]" in finding.detail
        with pytest.raises(AssertionError) as error:
            run_in_process(finding.repro)
        assert str(error.value) == f"value: {finding.detail}"


def test_tolerance_admits_a_lossy_kernel_or_forbids_rounding_a_result():
    assert not check_subclass(SlopedInt4.quantize, ops=["mm"], tolerance=0.2).findings
    assert faults(check_subclass(Rounded, ops=["exp"], tolerance=1e-3)) == {
        ("exp", "functional", "value")
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernel_that_scales_after_it_sums_is_no_finding(dtype):
    class Mine(Int4):
        pass

    @Mine.implements(aten.mm.default)
    def _(func, activations, weight):
        if isinstance(activations, Int4) or weight.shape[1] != 32:
            return NotImplemented
        codes = torch.stack(weight.nibbles(), -1).flatten(1).to(dtype)
        scaled = activations * weight.scales.flatten()
        return scaled @ codes - 8 * scaled.sum(1, keepdim=True)

    report = check_subclass(Mine.quantize, ops=["mm", "double"], dtype=dtype)
    assert report.calls["mm", "weight"]
    assert not report.findings, str(report)


def test_class_that_takes_few_shapes_is_compared_on_resized_samples():
    ops = ["sin", "add", "sum", "cat", "softmax", "mv", "nn.functional.linear", "index_select"]
    report = check_subclass(Int4.quantize, ops=[*ops, "lu_unpack"])
    assert all(report.calls[op, "functional"] for op in ops), report.calls
    assert report.calls["nn.functional.linear", "weight"] == 4
    # Scrambled pivots would crash lu_unpack.
    assert (report.findings, report.skipped) == ([], {})


def test_write_that_is_encoded_again_has_no_wrong_values_even_with_an_infinity():
    class Mine(Int4):
        def encode(self, values):
            return Mine.quantize(values)

    report = check_subclass(Mine.quantize, ops=["log", "sigmoid"], checks=["gradient"])
    assert report.calls["log", "inplace"]
    assert not [f for f in report.findings if "wrong values" in f.cause], str(report)


def test_unwrap_need_not_know_the_class_of_a_lazy_view():
    report = check_subclass(Int4.quantize, unwrap=Int4.decode, ops=["t", "split"])
    assert report.checked
    assert not report.findings, str(report)


@pytest.mark.parametrize("unwrap", [None, SwappedInt4.decode])
def test_class_that_decodes_other_values_than_it_was_given_fails(unwrap):
    report = check_subclass(SwappedInt4.quantize, unwrap=unwrap, ops=["sin"])
    assert {(f.kind, f.cause) for f in report.findings} == {("value", "values cannot be read")}
    with pytest.raises(AssertionError, match="a new instance holds"):
        run_in_process(report.findings[0].repro)


def test_class_whose_values_cannot_be_found_fails_and_is_told_to_pass_unwrap():
    class Secretive(Rounded):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is aten.copy_.default:
                raise NotImplementedError
            return super().__torch_dispatch__(func, types, args, kwargs)

    report = check_subclass(Secretive, ops=["neg"])
    assert report.values_unread == report.checked
    assert faults(report) == {("neg", "functional", "value")}
    assert "pass `unwrap`" in report.findings[0].detail
