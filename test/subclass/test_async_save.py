"""Wrappers go through torch.distributed.checkpoint and come back as they were."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from subclass.kinds import Book, Mine, Rows, Scaled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")

KINDS = {
    "transparent": Mine,
    "nested": lambda t: Mine(Rows.of(t)),
    "by hand": Book,
    "encoded": Rows.of,
    "without encode": lambda t: Scaled(t.char(), t.max() / 7, dtype=t.dtype),
}
# Older stagers keep a cache only in pinned memory, and of plain tensors.
CACHES = [False, True] if torch.__version__ >= "2.13" else [False]


def state_dict(values):
    return {name: make(values.clone().view(4, 2)[1:].t()) for name, make in KINDS.items()}


@pytest.mark.parametrize("cache", CACHES)
def test_async_save_stores_what_the_wrappers_held_when_it_was_called(cache, tmp_path):
    values = torch.arange(8.0)
    state, loaded = state_dict(values), state_dict(values * 0)
    writer = dcp.FileSystemWriter(tmp_path, cache_staged_state_dict=cache)
    saving = dcp.async_save(state, storage_writer=writer)
    if torch.__version__ >= "2.13":  # An older torch does not copy what is on the CPU already.
        for name, wrapper in state.items():
            wrapper.copy_(loaded[name])
    saving.result()
    with torch.serialization.safe_globals([Book, Mine, Rows, Scaled]):
        dcp.load(loaded, checkpoint_id=tmp_path)
    assert repr(loaded) == repr(state_dict(values))


def test_nobody_else_is_given_an_address_of_zero():
    with pytest.raises(RuntimeError, match="belongs to a wrapper"):
        Mine(torch.ones(2)).data_ptr()
