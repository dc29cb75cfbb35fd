import itertools
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal.two_tensor import TwoTensor

import tensor_kinds as kinds
import torch_storage_ext as tse
from subclass.kinds import Unguarded
from torch_storage_ext import _overlap

BUFFER_BYTES = 8192
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def shares(a, b):
    """shares_memory, which must be symmetric and agree with alias_groups."""
    answer = tse.shares_memory(a, b)
    assert tse.shares_memory(b, a) is answer
    assert tse.alias_groups({"a": a, "b": b}) == ([["a", "b"]] if answer else [])
    return answer


def any_layouts():
    """(dtype, offset, axes), with gaps, repeats, self-overlap and empty axes."""
    axis = st.tuples(st.sampled_from([2, 3, 4, 5, 1, 0]), st.integers(0, 40))
    dtypes = st.sampled_from([torch.uint8, torch.int16, torch.float32, torch.complex128])
    return st.tuples(dtypes, st.integers(0, 24), st.lists(axis, max_size=3))


def matrix_layouts():
    """Tiles of a matrix of 12 columns, some of which run past the end of a row."""
    rows = st.tuples(st.integers(1, 4), st.sampled_from([12, 24, 36]))
    columns = st.tuples(st.integers(1, 3), st.integers(1, 2))
    return st.tuples(st.just(torch.int16), st.integers(0, 60), st.tuples(rows, columns))


def view_of(buffer, layout):
    dtype, offset, axes = layout
    return buffer.view(dtype).as_strided([n for n, _ in axes], [step for _, step in axes], offset)


def bytes_of(layout):
    dtype, offset, axes = layout
    steps = itertools.product(*([index * stride for index in range(n)] for n, stride in axes))
    items = {offset + sum(step) for step in steps}
    return {item * dtype.itemsize + byte for item in items for byte in range(dtype.itemsize)}


def groups_by_brute_force(layouts):
    groups = []
    for index, layout in enumerate(layouts):
        members, covered = [index], bytes_of(layout)
        for other in [group for group in groups if group[1] & covered]:
            groups.remove(other)
            members, covered = members + other[0], covered | other[1]
        groups.append((members, covered))
    return sorted(sorted(members) for members, _ in groups if len(members) > 1)


class TestSharesMemory:
    @settings(seeded, max_examples=500)
    @given(any_layouts(), any_layouts())
    def test_matches_brute_force(self, device, a, b):
        buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        assert shares(view_of(buffer, a), view_of(buffer, b)) == bool(bytes_of(a) & bytes_of(b))

    @seeded
    @given(any_layouts(), any_layouts(), st.integers(0, 7))
    def test_matches_brute_force_across_storages_at_high_unmapped_addresses(self, a, b, shift):
        first, second = (kinds.at_address(2**63 - 64 + by, BUFFER_BYTES) for by in (0, shift))
        expected = bool(bytes_of(a) & {byte + shift for byte in bytes_of(b)})
        assert shares(view_of(first, a), view_of(second, b)) == expected

    def test_separate_allocations_do_not_share(self, device):
        x = torch.ones(4, device=device)
        assert shares(x, x)
        assert not shares(x, x.clone())

    def test_one_address_on_two_devices_is_two_places(self, accelerator):
        x = torch.ones(4, device=accelerator)
        assert not shares(x, kinds.at_address(x.data_ptr()))

    def test_mps_storages_are_compared_by_identity_and_have_no_address(self):
        # Handles of Metal buffers lie close together, however large the buffers are.
        first, second = (
            torch._C._construct_storage_from_data_pointer(handle, torch.device("mps"), 2**20)
            for handle in (4096, 4160)
        )
        assert shares(first, first)
        assert not shares(first, second)
        for ask in (tse.data_ptr, tse.const_data_ptr, lambda x: tse.pointer_table([x])):
            with pytest.raises(RuntimeError, match="the handle of a Metal buffer"):
                ask(first)

    def test_separate_storages_share_where_their_bytes_overlap(self):
        array = np.zeros(8)
        left, middle, right = (torch.from_numpy(array[i : i + 4]) for i in (0, 2, 4))
        assert tse.storage_id(left) != tse.storage_id(middle)
        assert shares(left, middle)
        assert not shares(left, right)

    def test_a_storage_stands_for_all_its_bytes(self, device):
        x = torch.ones(4, device=device)
        assert shares(x.untyped_storage(), x[3:])
        assert shares(x.untyped_storage(), x[1:].untyped_storage())
        assert not shares(x.untyped_storage(), x.clone().untyped_storage())

    def test_copy_on_write_twins_do_not_share_and_are_not_copied(self):
        x = torch.ones(4)
        twin = x._lazy_clone()
        assert not shares(x, twin)
        assert not shares(x.untyped_storage(), twin.untyped_storage())
        assert shares(twin, twin[1:])
        assert not shares(twin[:1], twin[1:])
        assert tse.const_data_ptr(x) == tse.const_data_ptr(twin)

    def test_a_plain_alias_of_copy_on_write_memory_shares_with_each_twin(self):
        x = torch.zeros(4)
        alias = torch.from_numpy(x.numpy())
        twin = x._lazy_clone()
        alias[0] = 1
        assert twin[0] == x[0] == 1
        assert shares(alias, x)
        assert shares(alias, twin)

    @pytest.mark.parametrize("make", [kinds.meta, kinds.fake])
    def test_tensors_with_no_address_share_within_one_storage(self, make):
        x = make()
        assert shares(x, x[2:])
        assert not shares(x[::2], x[1::2])
        assert not shares(x, make())

    def test_freeing_a_storage_changes_no_answer(self, device):
        x = torch.ones(8, device=device)
        head, tail = x[:4], x[4:]
        x.untyped_storage().resize_(0)
        assert shares(x, tail)
        assert not shares(head, tail)
        assert not shares(x, kinds.freed(device))

    def test_a_tensor_does_not_reach_past_its_storage_into_a_neighbours(self):
        whole = torch.ones(8, dtype=torch.uint8)
        packed = tse.unsafe_set_storage_(kinds.four_bit(count=8), whole.untyped_storage()[:4])
        assert shares(packed, whole[:4])
        assert not shares(packed, whole[4:])

    def test_no_elements_share_nothing(self, device):
        x = torch.ones(4, device=device)
        assert not shares(x[2:2], x)
        lazy = torch.nn.UninitializedParameter()
        assert not shares(lazy, lazy)

    def test_symbolic_layouts_compare_by_storage_and_add_no_guard(self):
        shape_env = ShapeEnv()
        mode = FakeTensorMode(shape_env=shape_env)
        x, y = (mode.from_tensor(torch.ones(5, 7), static_shapes=False) for _ in range(2))
        row, element = x[0], x[1, 1]
        guards = list(shape_env.guards)
        assert shares(x, row)
        assert shares(x.untyped_storage(), element)
        assert not shares(x, y)
        assert shape_env.guards == guards

    def test_looks_inside_nested_wrappers(self):
        x, y = torch.ones(4), torch.ones(4)
        wrapper = TwoTensor(x, y)
        assert shares(wrapper, y[1:])
        assert shares(TwoTensor(wrapper, TwoTensor(x + 1, x + 2)), TwoTensor(x + 3, y))
        assert not shares(wrapper[::2], wrapper[1::2])
        assert not shares(wrapper, wrapper.clone())

    def test_an_opaque_wrapper_compares_by_its_own_storage(self):
        class Opaque(torch.Tensor):
            __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

        a, b = (torch.Tensor._make_wrapper_subclass(Opaque, (4,)) for _ in range(2))
        assert not shares(a, b)
        assert shares(a, tse.unsafe_set_storage_(b, a))

    def test_a_wrapper_that_does_not_name_its_inner_tensor_shares_what_it_holds(self):
        t = torch.ones(4)
        first, second = Unguarded(t[:2]), Unguarded(Unguarded(t[1:]))
        assert shares(first, t)
        assert shares(first, second)
        assert not shares(first, Unguarded(t[2:]))

    @pytest.mark.parametrize(
        "make",
        [kinds.jagged, kinds.strided_nested, kinds.sparse, lambda: kinds.sparse(torch.sparse_csr)],
    )
    def test_nested_and_sparse_tensors_share_their_values(self, make):
        x = make()
        assert shares(x, x.values())
        assert not shares(x, x.clone())

    def test_common_offsets_or_indices_are_not_shared_elements(self):
        x = kinds.jagged()
        assert (x * 2).offsets() is x.offsets()
        assert not shares(x, x * 2)

    def test_decides_stepped_slices_of_unlike_reshapes(self):
        x = torch.empty(4096 * 1000 * 127, device="meta")
        a, b = x.view(127, 1000, 4096)[::3, ::5, ::2], x.view(4096, 127, 1000)[::5, ::3, 1::2]
        assert not shares(a, b)  # One has the even elements, the other the odd.
        assert shares(a, x.view(4096, 127, 1000)[5::5, 3::3, 2::2])

    def test_raises_rather_than_guess_at_the_solvers_bound(self, monkeypatch):
        monkeypatch.setattr(_overlap, "MAX_SOLVER_STEPS", 1000)
        # A subset-sum problem: do some of these strides add up to the element's offset?
        strides = torch.randint(2**50, 2**51, (30,)).tolist()
        buffer = torch.empty(sum(strides) + 1, dtype=torch.uint8, device="meta")
        with pytest.raises(RuntimeError, match="could not decide in 1000 steps"):
            tse.shares_memory(buffer.as_strided([2] * 30, strides), buffer[sum(strides) // 2])

    def test_a_cdata_integer_is_a_type_error(self):
        x = torch.ones(1)
        with pytest.raises(TypeError, match="b must be a Tensor or an UntypedStorage, not int"):
            tse.shares_memory(x, x.untyped_storage()._cdata)

    def test_a_tensor_inside_vmap_is_refused(self):
        with pytest.raises(RuntimeError, match="inside vmap"):
            torch.vmap(lambda row: tse.shares_memory(row, row))(torch.ones(2))


def tiles(matrix, rows, columns):
    return [tile for band in matrix.split(rows) for tile in band.split(columns, dim=1)]


class TestAliasGroups:
    @seeded
    @given(
        st.lists(any_layouts(), max_size=8) | st.lists(matrix_layouts(), min_size=4, max_size=12)
    )
    def test_matches_brute_force(self, device, layouts):
        buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
        views = {index: view_of(buffer, layout) for index, layout in enumerate(layouts)}
        assert tse.alias_groups(views) == groups_by_brute_force(layouts)

    @seeded
    @given(st.lists(matrix_layouts(), min_size=12, max_size=24), st.integers(1, 30))
    def test_matches_brute_force_when_a_wide_entry_spans_the_others(self, layouts, step):
        layouts = [*layouts, (torch.int16, 0, [(200 // step, step)])]
        buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8)
        views = {index: view_of(buffer, layout) for index, layout in enumerate(layouts)}
        assert tse.alias_groups(views) == groups_by_brute_force(layouts)

    def test_keeps_the_mappings_order_and_follows_sharing_through(self):
        x, y = torch.ones(4), torch.ones(4)
        named = {"z": x[2:], 7: y, "alone": y + 1, ("a",): x[:2], None: y, "whole": x}
        assert tse.alias_groups(named) == [["z", ("a",), "whole"], [7, None]]

    def test_a_wrapper_joins_the_groups_of_its_parts_but_is_no_group_by_itself(self):
        x, y, z = torch.ones(4), torch.ones(4), torch.ones(4)
        named = {"x": x, "y": y, "both": TwoTensor(x, y), "twice": TwoTensor(z, z)}
        assert tse.alias_groups(named) == [["x", "y", "both"]]

    def test_extra_state_is_in_no_group(self):
        x, extra = torch.ones(4), {"version": 1}
        named = {"a": x, "b": extra, "c": extra, "d": None, "e": x}
        assert tse.alias_groups(named) == [["a", "e"]]

    def test_values_made_on_demand_are_not_confused(self):
        class OnDemand(Mapping):
            def __getitem__(self, key):
                return torch.ones(4)

            def __iter__(self):
                return iter(range(100))

            def __len__(self):
                return 100

        assert tse.alias_groups(OnDemand()) == []

    def test_pairs_in_place_of_a_mapping_are_a_type_error(self):
        with pytest.raises(TypeError, match="must be a mapping of tensors, not generator"):
            tse.alias_groups(torch.nn.Linear(1, 1).named_parameters())

    @pytest.mark.parametrize(
        ("cut", "grouped"),
        [
            (lambda m: m.view(-1).split(8), 0),
            (lambda m: m.unbind(1), 0),
            (lambda m: [*m[::2].unbind(1), *m[1::2].unbind(1)], 0),
            (lambda m: tiles(m.view(100, 80), 2, 2), 0),
            (lambda m: [m._lazy_clone() for _ in range(1000)], 0),
            (lambda m: [m] * 1000, 1000),
            (lambda m: [*m.unbind(1), m], 1001),
            (lambda m: [*m.unbind(1), m[-1]], 1001),
            (lambda m: [m, *tiles(m.view(100, 80), 2, 2)], 2001),
            (lambda m: [*tiles(m.view(100, 80), 2, 2), *20 * [m]], 2020),
            (lambda m: [*tiles(m.view(100, 80), 2, 2), m.view(100, 80)[:, ::2]], 2001),
            (lambda m: m.view(-1).unfold(0, 4000, 4).unbind(), 1001),
        ],
    )
    def test_compares_few_pairs(self, cut, grouped):
        named = dict(enumerate(cut(torch.empty(8, 1000))))
        with mock.patch.object(_overlap, "overlap", wraps=_overlap.overlap) as compare:
            groups = tse.alias_groups(named)
        assert groups == ([list(range(grouped))] if grouped else [])
        assert compare.call_count <= 2 * len(named)


class TestStorageContext:
    def test_counts_storages_in_first_seen_order(self, device):
        x, y = torch.ones(4, device=device), torch.ones(4, device=device)
        first, second = tse.StorageContext(), tse.StorageContext()
        assert [first.key(t) for t in (x, y, x[1:], y.untyped_storage())] == [0, 1, 0, 1]
        assert [second.key(t) for t in (y, x)] == [0, 1]

    def test_tells_apart_temporaries_that_reuse_an_address(self, device):
        context, keys, addresses = tse.StorageContext(), [], set()
        for _ in range(1000):
            temporary = torch.ones(4, device=device)
            keys.append(context.key(temporary))
            addresses.add(temporary.data_ptr())
        assert len(addresses) < 1000
        assert keys == list(range(1000))

    def test_keeps_no_storage_alive(self):
        context, x = tse.StorageContext(), torch.ones(4)
        storage = weakref.ref(x.untyped_storage())
        context.key(x)
        assert tse.storage_use_count(x) == 1
        del x
        assert storage() is None

    def test_a_key_follows_the_storage_and_not_the_bytes_or_the_tensor(self):
        context, x, other = tse.StorageContext(), torch.ones(4), torch.ones(4096)
        assert context.key(x) == context.key(x.add_(1)) == context.key(x.resize_(4096)) == 0
        assert context.key(tse.unsafe_set_storage_(x, other)) == context.key(other) == 1
        assert context.key(torch.from_numpy(other.numpy())) == 2

    def test_threads_never_get_one_key_for_two_storages(self):
        context = tse.StorageContext()
        with ThreadPoolExecutor(4) as pool:
            keys = pool.map(lambda _: context.key(torch.ones(1)), range(2000))
        assert sorted(keys) == list(range(2000))

    def test_a_cdata_integer_is_a_type_error(self):
        with pytest.raises(TypeError, match="_cdata"):
            tse.StorageContext().key(torch.ones(1).untyped_storage()._cdata)
