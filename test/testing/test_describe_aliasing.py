import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

from testing.planted import Boxed
from torch_storage_ext import const_data_ptr
from torch_storage_ext.testing import describe_aliasing


def test_one_storage_is_told_apart_from_shared_memory(device):
    x = torch.ones(4, device=device)
    assert_expected_inline(
        describe_aliasing(even=x[::2], odd=x[1::2], x=x, same=x, bits=x[:1].view(torch.int16)),
        """\
storage 0, 16 bytes
  even: float32[2] strides (2) offset 0
  odd: float32[2] strides (2) offset 1
  x: float32[4] strides (1) offset 0
  same: is x
  bits: int16[2] strides (1) offset 0
even shares memory with x, same, bits
odd shares memory with x, same
x shares memory with same, bits
same shares memory with bits
""",
    )


def test_separate_storages_over_the_same_bytes_share():
    array = np.zeros(4, np.complex64)
    a, b = torch.from_numpy(array[:3]), torch.from_numpy(array[2:]).conj()
    assert_expected_inline(
        describe_aliasing(a=a, b=b),
        """\
storage 0, 24 bytes
  a: complex64[3] strides (1) offset 0
storage 1, 16 bytes
  b: complex64[2] strides (1) offset 0 conj
a shares memory with b
""",
    )


def test_wrapper_is_followed_by_its_inner_tensors():
    inner = torch.ones(2, 3)
    wrapper = Boxed(inner)
    assert_expected_inline(
        describe_aliasing(w=wrapper, row=wrapper[1], inner=inner),
        """\
storage 0, no data
  w: Boxed float32[2, 3] strides (3, 1) offset 0
  row: Boxed float32[3] strides (1) offset 3
storage 1, 24 bytes
  w.inner: float32[2, 3] strides (3, 1) offset 0
  row.inner: float32[3] strides (1) offset 3
  inner: is w.inner
w shares memory with row, inner
row shares memory with inner
""",
    )


def test_jagged_tensors_give_the_same_text_each_time():
    def describe():
        values = torch.ones(5, 2)
        jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))
        return describe_aliasing(jagged=jagged, values=values)

    assert describe() == describe()
    assert describe().endswith("jagged shares memory with values\n")


def test_tensors_without_dense_data_are_described():
    meta = torch.empty(3, device="meta")
    sparse = torch.eye(2).to_sparse()
    assert_expected_inline(
        describe_aliasing(sparse=sparse, meta=meta, tail=meta[1:], empty=torch.empty(0)),
        """\
no storage
  sparse: float32[2, 2] sparse_coo
storage 0, 12 bytes
  meta: float32[3] strides (1) offset 0
  tail: float32[2] strides (1) offset 1
storage 1, 0 bytes
  empty: float32[0] strides (1) offset 0
meta shares memory with tail
""",
    )


def test_parameter_of_a_lazy_module_is_described():
    assert_expected_inline(
        describe_aliasing(**dict(torch.nn.LazyLinear(2, bias=False).named_parameters())),
        """\
storage 0, 0 bytes
  weight: UninitializedParameter float32
no memory is shared
""",
    )


def test_copy_on_write_twins_share_nothing_and_stay_uncopied():
    x = torch.ones(2)
    twin = torch._lazy_clone(x)
    assert describe_aliasing(x=x, twin=twin).endswith("no memory is shared\n")
    assert const_data_ptr(x) == const_data_ptr(twin)


def test_other_objects_are_refused_by_name():
    with pytest.raises(TypeError, match="weights must be a Tensor, not list"):
        describe_aliasing(weights=[1.0])
