"""`unsafe_set_storage_`, through the function and through torch.ops."""

import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import tensor_kinds as kinds
import torch_storage_ext as tse


def state_of(tensor):
    layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
    return layout, tse.storage_id(tensor), tensor._version


class OwnsData(torch.Tensor):
    """Has __torch_dispatch__ and, unlike a wrapper, real data."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} reached the subclass")


def test_swap_changes_the_storage_and_the_version_alone(ops, device):
    tensor = torch.zeros(4, 4, device=device)[1:3, ::2]
    source = torch.arange(20, dtype=torch.float32, device=device)[5:].view(torch.int32)
    layout, _, version = state_of(tensor)
    source_before = state_of(source)
    assert ops.unsafe_set_storage_(tensor, source) is tensor
    assert state_of(tensor) == (layout, tse.storage_id(source), version + 1)
    assert state_of(source) == source_before
    assert tensor.tolist() == [[4, 6], [8, 10]]
    assert source.untyped_storage().nbytes() == 80


def test_swap_moves_one_owner_and_leaves_views_behind(ops, device):
    tensor, source = torch.zeros(2, device=device), torch.ones(2, device=device)
    view = tensor[:]
    ops.unsafe_set_storage_(tensor, source)
    assert (ops.storage_use_count(view), ops.storage_use_count(source)) == (1, 2)
    assert view.tolist() == [0, 0]


def test_swap_frees_the_old_storage(ops):
    tensor = torch.zeros(2)
    old = weakref.ref(tensor.untyped_storage())
    ops.unsafe_set_storage_(tensor, torch.ones(2))
    assert old() is None


def test_swap_takes_a_storage_object(device):
    tensor = torch.zeros(2, device=device)
    tse.unsafe_set_storage_(tensor, torch.ones(2, device=device).untyped_storage())
    assert tensor.tolist() == [1, 1]


def test_swap_to_its_own_storage_is_no_change(ops, device):
    tensor = torch.zeros(4, device=device)
    before = state_of(tensor)
    ops.unsafe_set_storage_(tensor, tensor[1:])
    assert state_of(tensor) == before


@pytest.mark.parametrize(
    ("make_source", "cause"),
    [
        (lambda device: torch.ones(1, device=device), "too small: it has 4 bytes.* needs 1600"),
        (kinds.freed, "no data: it is empty or was freed"),
        (kinds.wrapper, "no data: it belongs to a wrapper"),
        (lambda device: kinds.meta(), "no data: it is on the meta device"),
        (lambda device: kinds.fake(), "no data: it is on the meta device"),
        (lambda device: kinds.sparse(), "layout Sparse has no storage"),
    ],
    ids=["small", "freed", "wrapper", "meta", "fake", "sparse"],
)
def test_swap_refuses_a_source_it_cannot_read(ops, device, make_source, cause):
    tensor = torch.zeros(400, device=device)
    before = state_of(tensor)
    with pytest.raises(RuntimeError, match=cause):
        ops.unsafe_set_storage_(tensor, make_source(device))
    assert state_of(tensor) == before
    assert tensor.sum() == 0


def test_swap_refuses_a_source_on_another_device(ops, accelerator):
    here, there = torch.zeros(4), torch.ones(4, device=accelerator)
    for tensor, source in ((here, there), (there, here)):
        before = state_of(tensor)
        with pytest.raises(RuntimeError, match="on another device"):
            ops.unsafe_set_storage_(tensor, source)
        assert state_of(tensor) == before


@pytest.mark.parametrize(
    ("view", "needed"),
    [(lambda x: x[3:5], 20), (lambda x: x[::4], 20), (lambda x: x[:1].expand(99), 4)],
    ids=["offset", "strided", "expanded"],
)
def test_swap_needs_exactly_the_bytes_up_to_the_last_element(ops, view, needed):
    tensor = view(torch.zeros(8))
    with pytest.raises(RuntimeError, match=f"needs {needed}"):
        ops.unsafe_set_storage_(tensor, torch.ones(needed - 1, dtype=torch.uint8))
    ops.unsafe_set_storage_(tensor, torch.ones(needed // 4))
    assert tensor.eq(1).all()


def test_swap_counts_packed_elements_by_their_bytes(ops):
    tensor = kinds.four_bit(count=7)
    with pytest.raises(RuntimeError, match="needs 4"):
        ops.unsafe_set_storage_(tensor, torch.ones(3, dtype=torch.uint8))
    assert ops.unsafe_set_storage_(tensor, torch.ones(4, dtype=torch.uint8)) is tensor


@pytest.mark.parametrize("count", [0, 4])
def test_an_empty_tensor_fits_any_storage(ops, device, count):
    tensor, source = torch.ones(8, device=device)[8:], torch.ones(count, device=device)
    ops.unsafe_set_storage_(tensor, source)
    assert tse.storage_id(tensor) == tse.storage_id(source)


def test_swap_gives_a_freed_tensor_data_again(ops, device):
    tensor = ops.unsafe_set_storage_(kinds.freed(device), torch.ones(8, device=device))
    assert tensor.sum() == 8


def test_a_meta_tensor_takes_only_a_meta_storage(ops):
    tensor, source = kinds.meta(), kinds.meta()
    assert tse.storage_id(ops.unsafe_set_storage_(tensor, source)) == tse.storage_id(source)
    with pytest.raises(RuntimeError, match="on another device"):
        ops.unsafe_set_storage_(tensor, torch.ones(8))


@pytest.mark.parametrize("saved", ["input", "output"])
def test_swap_of_a_saved_tensor_is_autograds_in_place_error(ops, device, saved):
    x = torch.ones(4, device=device, requires_grad=True) * 2
    y = x.sin() if saved == "input" else x.exp()
    ops.unsafe_set_storage_(x if saved == "input" else y, torch.zeros(4, device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_swap_keeps_a_parameter_a_leaf(ops):
    parameter = torch.nn.Parameter(torch.zeros(2))
    ops.unsafe_set_storage_(parameter, torch.full((2,), 3.0))
    parameter.square().sum().backward()
    assert parameter.is_leaf
    assert parameter.grad.tolist() == [6, 6]


def test_an_inference_tensor_is_swapped_only_in_inference_mode(ops):
    with torch.inference_mode():
        tensor = ops.unsafe_set_storage_(torch.zeros(2), torch.ones(2))
    with pytest.raises(RuntimeError, match="inference tensor outside InferenceMode"):
        ops.unsafe_set_storage_(tensor, torch.zeros(2))
    assert tensor.tolist() == [1, 1]


def test_swap_keeps_the_conjugate_bit_and_ignores_the_sources(ops):
    tensor, source = torch.tensor([1j]).conj(), torch.tensor([2j]).conj()
    assert ops.unsafe_set_storage_(tensor, source) is tensor
    assert tensor.tolist() == [-2j]
    assert tse.storage_id(tensor) == tse.storage_id(source)


def test_swap_with_a_copy_on_write_source_copies_only_at_the_first_write(ops):
    original = torch.ones(2)
    source = original._lazy_clone()
    tensor = ops.unsafe_set_storage_(torch.zeros(2), source)
    assert kinds.is_copy_on_write(tensor)
    tensor.add_(1)
    assert (source.tolist(), original.tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize("make", [kinds.wrapper, kinds.fake, kinds.jagged])
@pytest.mark.parametrize(
    "make_source", [kinds.wrapper, kinds.fake, kinds.jagged, kinds.meta, lambda: torch.ones(1)]
)
def test_a_tensor_with_no_data_takes_any_storage_as_it_is(ops, make, make_source):
    tensor, source = make(), make_source()
    layout, _, version = state_of(tensor)
    assert ops.unsafe_set_storage_(tensor, source) is tensor
    assert state_of(tensor) == (layout, tse.storage_id(source), version)


def test_a_wrapper_that_took_real_storage_is_still_a_wrapper(ops):
    wrapper = ops.unsafe_set_storage_(kinds.wrapper(), torch.zeros(64))
    with pytest.raises(RuntimeError, match="wrapper"):
        ops.data_ptr(wrapper)
    ops.unsafe_set_storage_(wrapper, torch.zeros(1))
    assert wrapper._version == 0
    assert wrapper.a.sum() == 8


class Guarded(tse.WrapperTensor):
    pass


@pytest.mark.parametrize("make_source", [lambda: torch.ones(4), kinds.freed, kinds.wrapper])
@pytest.mark.parametrize("borrowed_before", [False, True])
def test_a_guarded_wrapper_stays_guarded_on_a_storage_that_it_cannot_read(
    ops, make_source, borrowed_before
):
    wrapper, other, source = Guarded(torch.zeros(64)), Guarded(torch.zeros(64)), make_source()
    if borrowed_before:
        large = torch.ones(64)
        assert tse.storage_id(ops.unsafe_set_storage_(wrapper, large)) == tse.storage_id(large)
    for each in (wrapper, other):
        ops.unsafe_set_storage_(each, source)
    assert tse.storage_id(wrapper) == tse.storage_id(other)
    for read in (lambda w: w.apply_(abs), torch.utils.dlpack.to_dlpack):
        with pytest.raises(RuntimeError, match="belongs to a wrapper tensor"):
            read(wrapper)


def test_a_view_of_a_guarded_wrapper_cannot_read_past_the_storage_that_it_took(ops):
    wrapper = ops.unsafe_set_storage_(Guarded(torch.zeros(64)[:4]), torch.ones(4))
    with pytest.raises(RuntimeError, match="belongs to a wrapper tensor"):
        wrapper.as_strided([64], [1]).apply_(abs)


def test_a_guarded_wrapper_refuses_a_meta_storage(ops):
    with pytest.raises(RuntimeError, match="cannot take the storage of a meta or fake tensor"):
        ops.unsafe_set_storage_(Guarded(torch.zeros(2)), kinds.meta())


def test_a_subclass_with_data_is_checked_like_a_plain_tensor(ops):
    tensor = torch.Tensor._make_subclass(OwnsData, torch.zeros(8))
    with pytest.raises(RuntimeError, match="too small"):
        ops.unsafe_set_storage_(tensor, torch.ones(1))
    source = torch.ones(8)
    assert ops.data_ptr(ops.unsafe_set_storage_(tensor, source)) == source.data_ptr()


def test_swap_adds_no_guard_on_symbolic_sizes(ops):
    shape_env = ShapeEnv()
    mode = FakeTensorMode(shape_env=shape_env)
    tensor, source = (mode.from_tensor(torch.ones(n), static_shapes=False) for n in (9, 5))
    assert isinstance(tensor.shape[0], torch.SymInt)
    ops.unsafe_set_storage_(tensor, source)
    assert ops.storage_use_count(source) == 2
    with pytest.raises(RuntimeError, match="fake"):
        ops.data_ptr(tensor)
    with pytest.raises(RuntimeError, match="meta"):
        tse.data_ptr(tensor.untyped_storage())
    assert shape_env.guards == []


def test_a_strided_nested_tensor_takes_a_buffer_that_holds_it(ops):
    nested = kinds.strided_nested()
    with pytest.raises(RuntimeError, match="too small"):
        ops.unsafe_set_storage_(nested, torch.zeros(15))
    ops.unsafe_set_storage_(nested, torch.zeros(16))
    assert nested._version == 1  # Or backward would read the new values in silence.
    assert [row.sum() for row in nested.unbind()] == [0, 0]
