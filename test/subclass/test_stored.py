"""What release 0.1.0 stored still loads."""

import pickle
from pathlib import Path

import pytest
import torch

from subclass.kinds import Mine, Scaled


def test_saved_wrappers_and_views_load():
    with torch.serialization.safe_globals([Mine, Scaled]):
        loaded = torch.load(Path(__file__).parent / "stored/wrappers-0.1.0.pt", weights_only=True)
    assert {name: (w + 0).tolist() for name, w in loaded.items()} == {
        "w": [[0, 0.5], [1, 1.5]],
        "view": [0.5, 1.5],
        "clear": [1, 2],
    }
    loaded["w"].codes.zero_()
    assert loaded["view"].tolist() == [0, 0]


@pytest.mark.parametrize(
    "name",
    [
        *("aliasing return_and_correct_aliasing", "guarded GuardedTensor", "wrapper WrapperTensor"),
        *("routes _call_unwrapped", "routes _convert", "routes _copy", "routes _map_inner"),
        *("routes _read_only", "routes _relayout_inner", "routes _run_override", "routes _wrap"),
        "routes _write_to_inner",
    ],
)
def test_each_name_in_a_class_that_was_pickled_by_value_is_found(name):
    module, attribute = name.split()
    assert callable(pickle.loads(f"ctorch_storage_ext.subclass.{module}\n{attribute}\n.".encode()))
