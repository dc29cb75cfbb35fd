"""WrapperTensor against plain tensors over torch's OpInfo database, and the few exceptions."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from subclass.kinds import Book, Mine, Rows, values
from torch_storage_ext.testing import check_subclass


def test_the_whole_database_shows_no_difference():
    report = check_subclass(Mine, unwrap=lambda w: w.inner)
    assert not report.findings, str(report)
    assert report.checked > 4500
    assert report.values_unread == 0
    # What follows is torch's doing. The tests below have the evidence.
    raising, mishandling_out = {"tensor_split"}, set()
    if torch.__version__ < "2.7":
        raising |= {"nanmean"}
        mishandling_out |= {"fft.hfft2", "fft.hfftn", "fft.ihfft2", "fft.ihfftn"}
    assert set(report.unsupported) == raising, report.declined
    assert mishandling_out == {
        finding.op
        for finding in report.before_dispatch
        if (finding.variant, finding.kind) != ("out_empty", "version")
    }


def test_a_hand_written_wrapper_differs_only_where_it_wraps_a_sparse_result():
    report = check_subclass(Book, unwrap=lambda w: w.inner, samples_per_op=1)
    sparse = {"to_sparse", "sparse.sampled_addmm"}
    assert {finding.op for finding in report.findings} == sparse, str(report)


class Recorder(TorchDispatchMode):
    """Changes nothing, but makes torch treat plain tensors as it treats every subclass."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, [*args, *(kwargs or {}).values()]))
        return func(*args, **(kwargs or {}))


def test_torch_reads_the_indices_of_tensor_split_before_it_dispatches():
    w, indices = Mine(torch.ones(4)), Mine(torch.tensor([1, 3]))
    with Recorder() as recorder, pytest.raises(RuntimeError, match="belongs to a wrapper tensor"):
        torch.tensor_split(w, indices)
    assert recorder.calls == []
    assert [values(part) for part in torch.tensor_split(w, indices.inner)] == [[1], [1, 1], [1]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [Mine, Book, Rows.of])
def test_matrix_rank_of_a_wrapper_writes_its_out(wrap, mode):
    half = torch.tensor(0.5)
    for tolerance in [{}, {"atol": half}, {"tol": 0.5}, {"tol": half}]:
        with mode():
            out = torch.empty(0, dtype=torch.int32)
            assert torch.linalg.matrix_rank(wrap(torch.eye(3)), **tolerance, out=out) is out
        assert out.tolist() == 3
    with pytest.raises(RuntimeError, match="be able to hold integers"):
        torch.linalg.matrix_rank(wrap(torch.eye(3)), out=torch.tensor(False))


def test_torch_never_writes_the_out_of_matrix_rank_for_other_subclasses():
    out = torch.tensor(7)
    with Recorder() as recorder:
        torch.linalg.matrix_rank(torch.eye(2), out=out)
    assert out.item() == 7
    assert not any(argument is out for _, arguments in recorder.calls for argument in arguments)


def test_torch_resizes_the_out_of_a_composite_op_with_an_op_of_its_own_for_a_subclass():
    x, plain, watched = torch.ones(2), torch.empty(0), torch.empty(0)
    torch.special.ndtr(x, out=plain)
    with Recorder() as recorder:
        torch.special.ndtr(x, out=watched)
    assert torch.ops.aten.resize_.default in [func for func, _ in recorder.calls]
    assert watched._version == plain._version + 1
