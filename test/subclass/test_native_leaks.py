"""The native functions behind subclasses leak no reference and no memory."""

from support import run_code


def test_many_calls_leak_no_reference_or_memory():
    run_code(
        """
        import torch
        import torch_storage_ext as tse
        from leak_check import CALLS, FAILING_CALLS, assert_calls_leak_nothing
        from subclass.kinds import Book, Mine, Unguarded
        from torch_storage_ext import _C

        aten, correct = torch.ops.aten, tse.return_and_correct_aliasing
        plain, bad = torch.ones(2, 2), object()
        w, view, other, mine = Book(plain), Book(plain[:]), Book(plain.clone()), Mine(plain)
        leaf = torch.ones(2, requires_grad=True)
        slotted, same = Unguarded(plain), Book(plain)
        args, kwargs, pair, size = (w, 1), {"out": other}, [view, view], [2, 2]
        outs, guarded = {"values": view, "indices": other}, w.untyped_storage()

        quick = [
            lambda: correct(aten.add.Tensor, args, None, view),
            lambda: correct(aten.select.int, args, None, view),
            lambda: correct(aten.split.Tensor, args, None, pair),
            lambda: correct(aten.add_.Tensor, args, None, view),
            lambda: correct(aten.add.out, args, kwargs, view),
            lambda: correct(aten.sort.values, args, outs, pair),
            lambda: correct(aten.reshape.default, args, None, view),
            lambda: correct(aten.contiguous.default, args, None, same),
            lambda: correct(aten.broadcast_tensors.default, ([w],), None, [same]),
            lambda: _C.check_layout(size, size, 1, torch.float32, 4),
            lambda: _C.guard_storage(other),
            lambda: _C.is_wrapper_with_layout(w),
            lambda: _C.take_layout(other, plain),
            lambda: _C.take_storage(slotted, None),
            lambda: (_C.take_storage(mine, w), _C.shadow_inner(mine, plain)),  # A new shadow.
            lambda: _C.follow_inner(mine, plain),
            lambda: (_C.follow_version(mine, w), _C.lend_version(mine), _C.lend_version(pair)),
            lambda: _C.hold_a_common_storage(w, pair),
            lambda: _C.storage_behind(mine.untyped_storage()),
            lambda: (_C.held_tensors(w), _C.held_tensors(slotted)),
            lambda: _C.call_with_math_bits(isinstance, w, Book),
        ]
        slow = [
            lambda: correct(aten.t_.default, (other,), None, view),
            lambda: Mine(plain.clone())[0] + 1,
            lambda: Book(plain),
            lambda: Mine(leaf * 1)[1:].unwrap().relu_().sum().backward(),
        ]
        failing = [
            lambda: correct(bad, args, None, view),
            lambda: correct(aten.t.default, bad, None, view),
            lambda: correct(aten.t.default, args, None, bad),
            lambda: correct(aten.sort.values, args, kwargs, pair),
            lambda: correct(aten.set_.source_Tensor, (other, bad), None, view),
            lambda: _C.check_layout(size, [1, -1], 1, torch.float32, None),
            lambda: _C.check_layout([2, bad], size, 1, torch.float32, None),
            lambda: _C.guard_storage(plain),
            lambda: _C.is_wrapper_with_layout(bad),
            lambda: _C.take_layout(w, bad),
            lambda: _C.take_storage(w, bad),
            lambda: _C.shadow_inner(mine, bad),
            lambda: _C.follow_inner(mine, bad),
            lambda: _C.follow_version(mine, bad),
            lambda: _C.make_view(mine, plain, len, bad),
            lambda: _C.storage_behind(guarded),
            lambda: _C.held_tensors(bad),
            lambda: _C.call_with_math_bits(len, args, {}),
        ]
        watched = [plain, w, view, other, mine, slotted, same, bad, args, kwargs, pair, size, outs]
        assert_calls_leak_nothing(quick, CALLS, watched)
        assert_calls_leak_nothing(slow, 10_000, watched)
        assert_calls_leak_nothing(failing, FAILING_CALLS, watched, failing=True)
    """,
        timeout=None,
    )
