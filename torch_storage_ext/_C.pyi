from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.types import Device

_T = TypeVar("_T")

# csrc/python/storage_bindings.cpp
def storage_use_count(x: Tensor | UntypedStorage) -> int: ...
def storage_id(x: Tensor | UntypedStorage) -> int: ...
def unsafe_set_storage_(tensor: Tensor, source: Tensor | UntypedStorage) -> Tensor: ...
def data_ptr(x: Tensor | UntypedStorage) -> int: ...
def const_data_ptr(x: Tensor | UntypedStorage) -> int: ...
def describe_storage(x: Tensor | UntypedStorage) -> tuple[int, int, int, bool]:
    """Its id, its address and bytes (0 if it has no address), and if it is copy-on-write."""

def pointer_table(
    tensors: Iterable[Tensor | UntypedStorage], *, dtype: torch.dtype = ..., device: Device = ...
) -> Tensor: ...

# csrc/python/aliasing_bindings.cpp
def return_and_correct_aliasing(func: Any, args: Any, kwargs: Any, out: Any) -> Any: ...
def set_aliasing_planner(planner: Callable[[Any], Any]) -> None: ...

# csrc/python/wrapper_bindings.cpp
def check_layout(
    size: Any, strides: Any, storage_offset: Any, dtype: torch.dtype, storage_size: Any
) -> None: ...
def guard_storage(wrapper: Tensor) -> None: ...
def is_wrapper_with_layout(tensor: Tensor) -> bool: ...
def take_layout(wrapper: Tensor, source: Tensor) -> None: ...
def take_storage(wrapper: Tensor, source: Tensor | UntypedStorage | None) -> None: ...
def shadow_inner(wrapper: Tensor, inner: Tensor) -> None: ...
def follow_inner(wrapper: Tensor, inner: Tensor) -> None:
    """Gives a transparent wrapper its inner tensor's layout, and the shadow of its storage."""

def storage_behind(storage: UntypedStorage) -> UntypedStorage: ...
def held_tensors(wrapper: Tensor) -> list[Tensor]: ...
def hold_a_common_storage(a: Any, b: Any) -> bool:
    """Whether a tensor in `a` has the storage of one in `b`. It looks into lists and wrappers."""

def call_with_math_bits(route: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """`route(args, kwargs)`. See `honour_math_bits` in csrc/torch_compat.h."""

# csrc/python/view_bindings.cpp
def make_view(
    view: Tensor, source: Tensor, replay: Callable[[Tensor, list[int]], Tensor], root: Tensor | None
) -> None:
    """Tells autograd that `view`, which keeps its `grad_fn`, is `replay(source, [])`.

    If `root` is given and has the dtype and the math bits of `view`, autograd is told instead that
    it is `replay(root, [*sizes, *strides, offset from the root])`.
    """

def has_long_replay(value: object) -> bool:
    """Whether this is a view that autograd would make again by a long chain of ops."""

def replay_from_root(view: Tensor, replay: Callable[[Tensor, list[int]], Tensor]) -> None:
    """Replaces that chain by one call of `replay`, as `make_view` describes it for a root."""

def views_are_tracked() -> bool:
    """False inside `__torch_dispatch__`, whose results must carry no record of autograd's."""

def mark_as_read_only_copy(capsule: object) -> None:
    """Sets those two flags of a DLPack capsule, if its version has flags."""

def follow_version(tensor: Tensor, source: Tensor) -> None:
    """Gives `tensor` the version counter of `source`, or none if that is an inference tensor."""

def lend_version(value: _T) -> _T:
    """Makes the inner tensors of a `WrapperTensor`, or of each in a list, use its counter."""

# csrc/python/offload_bindings.cpp
def punch_hole(descriptor: int, position: int, nbytes: int) -> None:
    """Frees a range of a file's blocks, on the systems that can."""

def close_file(descriptor: int) -> None:
    """Closes a nameless file without waiting for its blocks to be freed."""

def finalizer(callback: Callable[[], object]) -> object:
    """An object that calls `callback` when it is dropped. See csrc/python/finalizer.h."""

def lease_block_pool() -> object:
    """An object for whose lifetime the block pool serves. See csrc/offload/cpu/arena.h."""

def block_pool_stats() -> tuple[bool, int, int]:
    """Whether the pool is serving, and its live and cached bytes."""

def take_block_pool_peak() -> int:
    """The pool's highest live bytes since the last call."""

def trim_block_pool(keep_cached_bytes: int) -> None:
    """Gives the pool's other cached pages back to the system."""

# csrc/python/weight_bindings.cpp
class Departure:
    def is_done(self) -> bool: ...
    def finish(self) -> None: ...

class Weight:
    """See csrc/offload/weights/weight.h."""

    nbytes: int
    device: torch.device
    kind: str
    @staticmethod
    def of(storage: Tensor | UntypedStorage) -> Weight | None:
        """None unless the storage has a weight that is alive."""

    def place(self) -> Literal["on device", "cached", "leaving", "at home", "arriving"]: ...
    def has_home(self) -> bool: ...
    def is_alive(self) -> bool: ...
    def start_leaving(self) -> Departure: ...
    def drop(self) -> None: ...
    def prefetch(self) -> None: ...
    def prepare_use(self) -> None: ...
    def release(self) -> None: ...
    def watch_address(self, on_address_taken: Callable[[Weight], object]) -> None: ...

class Homes:
    def manage(self, storage: Tensor | UntypedStorage, kind: str) -> Weight | None:
        """`kind` is "weight", "table" or "state"."""

class PinnedHomes(Homes):
    planned_bytes: int
    def __init__(self, device: torch.device, sizes: list[int]) -> None: ...

def file_homes(descriptor: int, private_files: list[tuple[int, int]]) -> Homes:
    """See csrc/offload/weights/file_homes.h."""

def absent_weight_bytes() -> int: ...

# csrc/python/engine_bindings.cpp
class Engine:
    """See csrc/offload/engine/engine.h."""

    def __init__(self, setup: object) -> None: ...
    def is_open(self) -> bool:
        """Whether any thread is inside a block."""

    def is_entered(self) -> bool:
        """Whether this thread is."""

    def synchronize(self) -> None: ...
    def manage(self, weights: list[Weight]) -> None: ...
    def pack_hook(self) -> Callable[[Tensor], object]: ...
    def steps(self, fullest: bool) -> list[dict[str, Any]]:
        """What was measured on each device, in its last finished step or in its fullest."""

class PeakWatch:
    def __init__(self, engine: Engine, device: torch.device) -> None: ...
    def read(self) -> list[int] | None:
        """The two bounds on the peak since the last call, and the last step's limit or 0.

        None if the engine does not serve the device.
        """

def note_chunked_loss(device: torch.device, growth: float, sum_bytes: int) -> None:
    """Tells the report of this thread's budget, if it has one. See `Journal` in journal.h."""

def note_chunked_mlp(device: torch.device) -> None: ...
def keep_hook(tensor: Tensor) -> object:
    """A pack hook whose tensors stay where they are."""

def unpack_hook(packed: object) -> Tensor: ...

# csrc/python/block_bindings.cpp
def enter_block(self: _T) -> _T:
    """`__enter__` for a class with the attributes of `NativeBlock` in offload/_hooks.py."""

def exit_block(self: object, *args: object) -> None: ...

class Pause:
    def __init__(self, engine: Engine) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...

class Block:
    """One use of a context manager. Opening or closing it twice in a row does nothing more."""

    def __init__(self, manager: object) -> None: ...
    def open(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...

# csrc/python/region_bindings.cpp
class Region:
    """See csrc/offload/engine/region_runs.h."""

    @staticmethod
    def for_this_thread() -> Region | None: ...
    def is_nested(self) -> bool: ...
    def save_again(self, tensor: Tensor) -> object:
        """What `unpack_hook` takes."""

class FirstRun:
    """Hooks that give each save to the budget as well as to torch's two hooks."""

    def __init__(
        self,
        region: Region,
        pack: object,
        unpack: object,
        generators: tuple[list[Any], list[Any], list[Any]],
        stops_early: bool,
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...

class SecondRun:
    """Sets the two hooks, and lets the budget see the ops."""

    def __init__(self, region: Region, pack: object, unpack: object) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...

def note_replacement(old: Tensor) -> None:
    """Tells the regions which have read `old` that a module is about to replace it."""

def innermost_pack_hook() -> Callable[[Any], object]: ...
