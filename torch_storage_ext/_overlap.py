"""Decides which strided sets of bytes overlap. It works on numbers, and never sees a tensor."""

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

# Deciding whether two strided layouts overlap is NP-complete, so NumPy's solver gets a bound, which
# it reaches within seconds. Two slices of one tensor need a handful of steps. Stepped slices of
# differently shaped views rarely need over a million.
MAX_SOLVER_STEPS = 10_000_000

_PERIODS_TO_TRY = 4
_MAX_WIDE_FOOTPRINTS = 8  # Comparing this many with all the others still takes linear time.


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
#   twin: the storage's id if it is copy-on-write, and otherwise 0. Two such storages have the same
#     address, but never see each other's writes.
# It is a plain tuple because the garbage collector ignores tuples of numbers. Thousands of
# instances of a class would trigger full collections, which take as long as all the work here.
Footprint = tuple[int, int, int, _Axes, int, int]
_start, _end, _axes, _owner, _twin = map(itemgetter, (0, 1, 3, 4, 5))


def footprint(address: int, layout: Layout, owner: int, twin: int) -> Footprint:
    """A layout's bytes in a storage at `address`."""
    item_bytes, offset, sizes, strides = layout
    start = address + offset * item_bytes
    span_bytes, run_bytes, axes = _simplify(item_bytes, sizes, strides)
    return start, start + span_bytes, run_bytes, axes, owner, twin


# The cache lets equal layouts share one tuple of axes. The garbage collector needs several passes
# before it stops tracking a new nested tuple, so making thousands of them is slow.
@functools.lru_cache(maxsize=256)
def _simplify(
    item_bytes: int, sizes: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int, _Axes]:
    """Returns (span_bytes, run_bytes, axes), with as few axes as possible. Dense data has none."""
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
            # These are two tiles of one matrix. All rows of the later tile cover the same columns,
            # so it is enough to test its first row. The only candidate in the earlier tile is the
            # first row that ends after `later_start`.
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
    """Yields pairs of owners whose bytes overlap: not every pair, but enough to connect each group.

    To avoid comparing all pairs, it splits the footprints into clusters that cannot overlap. A
    footprint's *shadow* is an interval that covers its addresses, taken either as they are or
    modulo some period. Two footprints can overlap only if their shadows do, so a gap between
    shadows splits a cluster. Plain addresses separate the slices of a flat buffer. Addresses modulo
    the row length separate the columns of a matrix, which all span the same range.

    A few wide footprints, such as a matrix among its tiles, can cover all the gaps between the
    others. They are then taken out and compared with every footprint. A cluster that still cannot
    be split is compared pair by pair.
    """
    pending = [footprints]
    while pending:
        cluster = pending.pop()
        gapless = []
        for shadows in _projections(cluster):
            if gaps := _find_gaps(shadows):
                for first, last in pairwise([0, *gaps, len(shadows)]):
                    if last - first > 1:
                        pending.append([region for _, _, region in shadows[first:last]])
                break
            gapless.append(shadows)
        else:
            wide, others = min(map(_split_off_widest, gapless), key=lambda split: len(split[0]))
            if len(wide) <= _MAX_WIDE_FOOTPRINTS < len(others):
                for a, b in chain(combinations(wide, 2), product(wide, others)):
                    if overlap(a, b):
                        yield _owner(a), _owner(b)
                pending.append(others)
            else:
                yield from _sweep(min(gapless, key=_count_crossings))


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
    """Goes through the shadows in order, and keeps the sets of footprints that are connected.

    Each footprint is compared with the members of a set only until one of them overlaps it.
    """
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
    """The components of a graph that have two or more nodes. Each is sorted, and so is the list."""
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
