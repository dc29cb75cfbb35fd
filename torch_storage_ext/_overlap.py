"""The geometry of strided memory: which sets of bytes meet. Nothing here knows a tensor."""

import functools
import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, combinations, pairwise, product
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

# Overlap of strided layouts is NP-complete. This many candidate solutions take up to seconds.
# Slices of one shape need a handful, and stepped slices of unlike reshapes rarely over a million.
MAX_SOLVER_STEPS = 10_000_000

_PERIODS_TO_TRY = 4
_MAX_WIDE_FOOTPRINTS = 8  # So many can be compared with all the others in linear time.


class Layout(NamedTuple):
    """A tensor's view of its storage, counted in items. No size is 0."""

    item_bytes: int
    offset: int = 0
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


_Axes = tuple[tuple[int, int], ...]

# A non-empty set of bytes: (start, end, run_bytes, axes, owner, twin).
#   run_bytes, axes: a run of bytes at `start`, repeated along each (stride in bytes, count).
#   owner: whose bytes these are, in the caller's numbering.
#   twin: which copy-on-write twin sees them, or 0. Two twins never meet.
# The garbage collector ignores plain tuples of numbers. Thousands of objects of any class would
# set off collections of the whole heap, which take as long as all the work here.
Footprint = tuple[int, int, int, _Axes, int, int]
_start, _end, _axes, _owner, _twin = map(itemgetter, (0, 1, 3, 4, 5))


def footprint(address: int, layout: Layout, owner: int, twin: int) -> Footprint:
    """A layout's bytes in a storage at `address`."""
    item_bytes, offset, sizes, strides = layout
    start = address + offset * item_bytes
    span_bytes, run_bytes, axes = _simplify(item_bytes, sizes, strides)
    return start, start + span_bytes, run_bytes, axes, owner, twin


# Like layouts share their axes: the collector is slow to see that new nested tuples hold no cycle.
@functools.lru_cache(maxsize=256)
def _simplify(
    item_bytes: int, sizes: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int, _Axes]:
    """The bytes spanned, the run, and the fewest axes that repeat it: none for a dense block."""
    span_bytes = run_bytes = item_bytes
    kept: list[tuple[int, int]] = []
    for stride, count in sorted(zip(strides, sizes, strict=True)):
        stride *= item_bytes
        reach = stride * (count - 1)
        span_bytes += reach
        if reach == 0:
            continue
        if stride <= run_bytes:
            run_bytes += reach
        elif kept and stride % kept[-1][0] == 0 and stride <= math.prod(kept[-1]):
            inner_stride, inner_count = kept[-1]
            kept[-1] = (inner_stride, inner_count + reach // inner_stride)
        else:
            kept.append((stride, count))
    return span_bytes, run_bytes, tuple(kept)


def overlap(a: Footprint, b: Footprint) -> bool:
    """Whether two footprints in one address space have a byte in common."""
    start, end, run_bytes, axes, _, twin = min(a, b)
    later_start, _, later_run_bytes, later_axes, _, later_twin = max(a, b)
    if later_start >= end or (twin and later_twin and twin != later_twin):
        return False
    if later_start < start + run_bytes:
        return True
    if len(axes) == 1 and len(later_axes) <= 1:
        stride, count = axes[0]
        later_stride, _ = later_axes[0] if later_axes else axes[0]
        if stride == later_stride:
            # Two tiles of one matrix. The later one's rows lie as its first does, so if any of
            # them meets a row, the first one does: the row that ends next after its start.
            row = (later_start - start - run_bytes) // stride + 1
            return row < count and start + row * stride < later_start + later_run_bytes
    # Only the distance matters, and NumPy's arithmetic cannot take addresses of 2**63 and more.
    first = _phantom_array(1, run_bytes, axes)
    later = _phantom_array(1 + later_start - start, later_run_bytes, later_axes)
    try:
        return bool(np.shares_memory(first, later, MAX_SOLVER_STEPS))  # type: ignore[arg-type]
    except (RuntimeError, OverflowError) as error:
        raise RuntimeError(
            f"could not decide in {MAX_SOLVER_STEPS} steps whether two tensors share memory: "
            f"their (stride in bytes, size) pairs {axes} and {later_axes} are too irregular"
        ) from error


def links(footprints: list[Footprint]) -> Iterator[tuple[int, int]]:
    """Pairs of owners whose bytes meet: not all pairs, but enough to connect those that do.

    Footprints can only meet if their shadows do, both on the address line and modulo any period.
    The first parts the slices of a flat buffer, and the second the columns of a matrix, which all
    span the same addresses. A few wide footprints, such as a matrix among its tiles, hide the gaps
    between the others, so they are taken out and compared with all. What still cannot be parted is
    compared pair by pair.
    """
    pending = [footprints]
    while pending:
        cluster = pending.pop()
        tangles = []
        for shadows in _projections(cluster):
            if gaps := _find_gaps(shadows):
                for first, last in pairwise([0, *gaps, len(shadows)]):
                    if last - first > 1:
                        pending.append([region for _, _, region in shadows[first:last]])
                break
            tangles.append(shadows)
        else:
            wide, others = min(map(_split_off_widest, tangles), key=lambda split: len(split[0]))
            if len(wide) <= _MAX_WIDE_FOOTPRINTS < len(others):
                for a, b in chain(combinations(wide, 2), product(wide, others)):
                    if overlap(a, b):
                        yield _owner(a), _owner(b)
                pending.append(others)
            else:
                yield from _sweep(min(tangles, key=_count_crossings))


_Shadow = tuple[int, int, Footprint]  # The interval [low, high) that covers a footprint's image.


def _projections(cluster: list[Footprint]) -> Iterator[list[_Shadow]]:
    """The cluster's shadows under each projection that is worth trying, sorted by `low`."""

    def in_order(shadows: Iterable[_Shadow]) -> list[_Shadow]:
        return sorted(shadows, key=itemgetter(0))

    yield in_order((_start(each), _end(each), each) for each in cluster)
    if all(map(_twin, cluster)):
        yield in_order((_twin(each), _twin(each) + 1, each) for each in cluster)
    if strides := Counter(stride for each in cluster for stride, _ in _axes(each)):
        periods = {stride for stride, _ in strides.most_common(_PERIODS_TO_TRY)}
        periods.add(math.gcd(*(axes[-1][0] for axes in map(_axes, cluster) if axes)))
        origin = min(map(_start, cluster))
        for period in sorted(periods, reverse=True):
            yield in_order(_shadow_modulo(period, origin, each) for each in cluster)


def _shadow_modulo(period: int, origin: int, region: Footprint) -> _Shadow:
    start, _, run_bytes, axes, _, _ = region
    low = (start - origin) % period
    high = low + run_bytes
    for stride, count in axes:
        high += stride % period * (count - 1)
    return (low, high, region) if high <= period else (0, period, region)


def _find_gaps(shadows: list[_Shadow]) -> list[int]:
    """The index of each shadow that begins after all earlier ones have ended."""
    reaches = accumulate(map(itemgetter(1), shadows[:-1]), max)
    return [index for index, reach in enumerate(reaches, 1) if shadows[index][0] >= reach]


def _count_crossings(shadows: list[_Shadow]) -> int:
    lows = [low for low, _, _ in shadows]
    return sum(bisect_left(lows, high) - index - 1 for index, (_, high, _) in enumerate(shadows))


def _split_off_widest(shadows: list[_Shadow]) -> tuple[list[Footprint], list[Footprint]]:
    """The footprints whose shadows are over half as wide as the widest one, and the others."""
    half = max(high - low for low, high, _ in shadows) // 2
    return (
        [region for low, high, region in shadows if high - low > half],
        [region for low, high, region in shadows if high - low <= half],
    )


def _sweep(shadows: list[_Shadow]) -> Iterator[tuple[int, int]]:
    """Compares each footprint with the connected sets that its shadow touches, one hit per set."""
    open_sets: list[deque[_Shadow]] = []
    for shadow in shadows:
        low, _, region = shadow
        joined, apart = deque([shadow]), []
        for members in open_sets:
            if _turn_to_a_hit(members, low, region):
                yield _owner(members[0][2]), _owner(region)
                smaller, joined = sorted((joined, members), key=len)
                joined += smaller
            elif members:
                apart.append(members)
        open_sets = [*apart, joined]


def _turn_to_a_hit(members: deque[_Shadow], low: int, region: Footprint) -> bool:
    """Rotates a member that meets `region` to the front, and drops those that end before `low`.

    The next search starts there, because what met one footprint is likely to meet the next.
    """
    for _ in range(len(members)):
        _, high, other = members[0]
        if high <= low:
            members.popleft()
        elif overlap(other, region):
            return True
        else:
            members.rotate(-1)
    return False


def connected_groups(pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
    """The connected sets of two or more in a graph, each sorted, by their first member."""
    parents: dict[int, int] = {}

    def root(node: int) -> int:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parent
        return node

    for a, b in pairs:
        parents[root(b)] = root(a)
    groups = defaultdict(list)
    for node in sorted(parents):
        groups[root(node)].append(node)
    return [group for group in groups.values() if len(group) > 1]


def _phantom_array(address: int, run_bytes: int, axes: _Axes) -> Any:
    """An array with a footprint's layout at a made-up address. It must never be read."""
    strides, shape = zip((1, run_bytes), *axes, strict=True)
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (address, True),
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
