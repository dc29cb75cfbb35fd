"""The gradient, compile and serialization checks, and other devices than the CPU."""

import copy
import threading

import pytest
import torch

from support import run_code
from testing.planted import Boxed, Doubled, Int4, aten, run_in_process
from torch_storage_ext import WrapperTensor
from torch_storage_ext.testing import check_subclass

CHECKS = ["gradient", "compile", "serialization"]
NO_HISTORY = "two tensors share memory but not history"


class Clear(WrapperTensor):
    pass


def causes(report, kind):
    return {(f.op, f.variant, f.cause) for f in report.findings if f.kind == kind}


@pytest.fixture(scope="module")
def doubled():
    return check_subclass(Doubled, unwrap=Doubled.read, ops=["tanh"], checks=CHECKS)


def test_optional_checks_run_only_on_request():
    report = check_subclass(Doubled, unwrap=Doubled.read, ops=["tanh"])
    assert not {f.kind for f in report.findings} & set(CHECKS)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("gradient", "backward gives wrong values"),
        ("compile", "wrong values"),
        ("serialization", "pickle changes the values"),
    ],
)
def test_each_check_finds_its_fault_and_its_repro_shows_it(doubled, kind, cause):
    finding = next(f for f in doubled.findings if (f.kind, f.variant) == (kind, "functional"))
    assert finding.cause == cause
    assert f"compared by the {kind} check" in str(doubled)
    with pytest.raises(AssertionError) as error:
        run_in_process(finding.repro)
    assert str(error.value) == f"{kind}: {finding.detail}"


@pytest.mark.parametrize("wrap", [Clear, Int4.quantize])
def test_wrapper_tensor_passes_every_check(wrap):
    ops = ["t", "mul", "nn.functional.linear"]
    report = check_subclass(wrap, ops=ops, samples_per_op=1, checks=CHECKS)
    assert not report.findings, str(report)
    assert all(report.calls[op, check] for op in ops for check in CHECKS)


def test_gradient_check_covers_forward_mode_a_cut_graph_and_a_backward_that_raises():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2 * ctx.saved_tensors[0]

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * ctx.saved_tensors[0]

    class Mine(Boxed):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                if func is torch.square:
                    return Square.apply(*args)
                if func is torch.exp and not kwargs:
                    return args[0].detach().exp()
                return func(*args, **(kwargs or {}))

        @classmethod
        def compute(cls, func, args, kwargs):
            if func is aten.tanh_backward.default:
                return args[0].iner
            if func is aten.sigmoid_backward.default:
                raise NotImplementedError("inference only")
            return super().compute(func, args, kwargs)

    ops = ["square", "exp", "tanh", "sigmoid", "prod"]
    report = check_subclass(Mine, ops=ops, checks=["gradient"])
    assert {(op, cause) for op, _, cause in causes(report, "gradient")} == {
        ("square", "forward mode gives wrong values"),
        ("exp", "backward loses a derivative"),
        ("tanh", "backward raises AttributeError"),
        ("wrap", NO_HISTORY),
    }
    assert report.declined == {("sigmoid", "gradient"): "NotImplementedError: inference only"}


class Into(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: Boxed(tensor.detach()))
    backward = staticmethod(lambda ctx, gradient: gradient.inner)


class OutOf(torch.autograd.Function):
    forward = staticmethod(lambda ctx, boxed: boxed.inner.detach())
    backward = staticmethod(lambda ctx, gradient: Boxed(gradient))


@pytest.mark.parametrize(
    ("wrap", "unwrap", "faulty"),
    [
        (Into.apply, OutOf.apply, ["wrap", "unwrap"]),
        (lambda t: Into.apply(t.clone()), lambda w: OutOf.apply(w).clone(), []),
        (lambda t: Boxed(t.detach()), Boxed.read, []),
    ],
    ids=["shared", "copied", "detached"],
)
def test_gradient_check_finds_memory_that_is_shared_without_history(wrap, unwrap, faulty):
    report = check_subclass(wrap, unwrap=unwrap, ops=["sin"], samples_per_op=1, checks=["gradient"])
    found = [finding for finding in report.findings if finding.kind == "gradient"]
    assert [(finding.op, finding.cause) for finding in found] == [(op, NO_HISTORY) for op in faulty]
    assert {op for op, _ in report.calls} == {"sin"}
    for finding in found:
        with pytest.raises(AssertionError, match="but not the gradient through it"):
            run_in_process(finding.repro)


def test_gradient_of_activations_through_a_frozen_quantized_weight_is_held_to_full_precision():
    class Mine(Int4):
        pass

    @Mine.implements(aten.t.default)
    def used_by_backward_alone(func, weight):
        return Mine.quantize(weight.decode().t() * 1.02)

    report = check_subclass(Mine.quantize, ops=["mm"], checks=["gradient"])
    assert ("mm", "weight", "backward gives wrong values") in causes(report, "gradient")
    assert {f.kind for f in report.findings} == {"gradient"}


def test_compile_check_sees_a_lost_write_a_lost_alias_and_a_kernel_that_cannot_be_traced():
    def is_traced(tensor):
        return torch.compiler.is_compiling() or type(tensor.inner) is not torch.Tensor

    class Mine(WrapperTensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.neg_ and is_traced(args[0]):
                return args[0]
            if func is torch.t and is_traced(args[0]):
                args = (args[0].clone(),)
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    @Mine.implements(aten.i0.default)
    def _(func, tensor):
        return Mine(torch.from_numpy(tensor.inner.numpy()).i0())

    report = check_subclass(Mine, ops=["neg", "t", "i0"], samples_per_op=1, checks=["compile"])
    assert {fault for fault in causes(report, "compile") if fault[1] != "method"} == {
        ("neg", "inplace", "a write bumps no version"),
        ("t", "functional", "a view is a copy"),
        ("i0", "functional", "the call does not compile"),
    }


def test_class_that_does_not_show_its_inner_tensors_does_not_pass_the_compile_check():
    report = check_subclass(Boxed, ops=["t"], samples_per_op=1, checks=["compile"])
    (finding,) = report.findings
    assert (finding.kind, finding.cause) == ("compile", "the call does not compile")
    assert "lacks __tensor_flatten__" in finding.detail


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("lock", "pickle raises TypeError"),
        ("shallow", "deepcopy shares the data"),
        ("plain", "pickle changes the class"),
        ("forgetful", "pickle changes the values"),
    ],
)
def test_serialization_check_finds(fault, cause):
    class Mine(WrapperTensor):
        def __reduce_ex__(self, protocol):
            if fault == "plain":
                return self.inner.__reduce_ex__(protocol)
            duplicate = Mine(self.inner) if fault == "forgetful" else self
            return WrapperTensor.__reduce_ex__(duplicate, protocol)

        def __deepcopy__(self, memo):
            return copy.copy(self) if fault == "shallow" else super().__deepcopy__(memo)

    @Mine.implements(aten.sin.default)
    def reads_an_attribute(func, tensor):
        return NotImplemented if hasattr(tensor, "ready") else tensor

    def wrap(tensor):
        wrapper = Mine(tensor)
        wrapper.ready = threading.Lock() if fault == "lock" else True
        return wrapper

    report = check_subclass(wrap, ops=["sin"], checks=["serialization"])
    assert ("sin", "functional", cause) in causes(report, "serialization")


def test_what_plain_tensors_cannot_do_either_is_no_finding():
    # torch cannot pickle complex32, and cannot resize a storage that it has loaded.
    report = check_subclass(Clear, ops=["chalf", "addbmm"], checks=["serialization"])
    assert not report.findings, str(report)


def test_check_that_compared_nothing_does_not_pass():
    with pytest.raises(RuntimeError, match="the gradient check compared nothing"):
        check_subclass(Clear, ops=["argmax"], checks=["gradient"])


def test_cpu_sweep_works_after_the_caller_has_counted_its_gpus():
    run_code(
        """
        import os, torch
        from torch_storage_ext import WrapperTensor
        from torch_storage_ext.testing import check_subclass

        # What a CUDA build does on a machine with a GPU: counting it spoils every later fork.
        caller = os.getpid()
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        torch.cuda._is_in_bad_fork = lambda: os.getpid() != caller

        class Mine(WrapperTensor):
            pass

        report = check_subclass(Mine, ops=["t"], samples_per_op=1, checks=["compile"])
        assert report.calls["t", "compile"] and not report.findings, str(report)
        assert torch.cuda.is_available()
        """
    )


@pytest.mark.sim
def test_faults_on_an_accelerator_are_found_there():
    from testing.on_sim import OnDevice

    ops = ["sin", "tanh", "t", "nn.functional.dropout"]
    report = check_subclass(OnDevice, ops=ops, samples_per_op=1, checks=CHECKS, device="sim:1")
    assert {(f.op, f.kind) for f in report.findings} == {("sin", "value"), ("tanh", "gradient")}
    assert all(report.calls["t", check] for check in CHECKS)
    with pytest.raises(AssertionError, match=r"value: sin\("):
        run_in_process(next(f.repro for f in report.findings if f.kind == "value"))


@pytest.mark.sim
def test_cpu_gradients_are_checked_although_the_caller_has_autograd_threads():
    from testing.on_sim import OnDevice

    report = check_subclass(lambda t: OnDevice(t), ops=["sin", "tanh"], checks=["gradient"])
    assert {(f.op, f.kind) for f in report.findings} == {("tanh", "gradient")}
