"""What capturing a graph forbids, and what it does to memory.

    with capture() as graph:
        step()
    del graph  # Its pool can now be released.

Unlike on CUDA, the captured work runs at once, and there is no replay.
"""

import contextlib
import weakref

import torch

from . import _library


class Graph:
    """Keeps a private pool reserved. Only the requests made during its capture can use it."""

    def __init__(self, pool_id):
        weakref.finalize(self, _library().sim_release_graph, pool_id)


@contextlib.contextmanager
def capture():
    """Like `torch.cuda.graph`, it waits for the device, empties the cache and takes a new stream.

    Inside, querying or waiting for the device, a stream or an event raises `RuntimeError`, and so
    does emptying a cache. The block then raises as it ends, even if that error was caught.
    """
    torch.accelerator.synchronize()  # This also refuses a capture inside another.
    torch.accelerator.empty_cache()
    with torch.sim.stream(torch.Stream()):
        graph = Graph(_library().sim_begin_capture())
        try:
            yield graph
        finally:
            failure = _library().sim_end_capture().decode()
    if failure:
        raise RuntimeError(f"the capture has failed: {failure}")
