"""How alias_groups scales, and the time of one shares_memory call.

    python benchmarks/identity.py

It exits with an error if 30,000 entries take a second, or over 15 times as long as 3,000.
"""

import statistics
import timeit

import torch
from safetensors.torch import _find_shared_tensors

import torch_storage_ext as tse

SMALL, LARGE = 3_000, 30_000
MAX_SECONDS, MAX_GROWTH = 1, 15
ROUNDS = 5


def columns_and_a_row(count):
    matrix = torch.empty(8, count - 1)
    return [*matrix.unbind(1), matrix[-1]]


def a_matrix_and_its_tiles(count):
    # The tiles are parts of columns, because safetensors raises for wider ones.
    matrix = torch.empty(count // 25, 100)
    return [matrix, *(tile for band in matrix.split(4) for tile in band.unbind(1))]


WORKLOADS = {
    "separate tensors": lambda count: [torch.empty(8) for _ in range(count)],
    "slices of a flat buffer": lambda count: torch.empty(8 * count).split(8),
    "columns of a matrix": lambda count: torch.empty(8, count).unbind(1),
    "columns and one row": columns_and_a_row,
    "a matrix and its tiles": a_matrix_and_its_tiles,
}


def mean_seconds(function, *args, calls=1):
    # With the garbage collector on, as it is for users: its work grows with the number of objects.
    return timeit.timeit(lambda: function(*args), "import gc; gc.enable()", number=calls) / calls


def main():
    print(f"torch {torch.__version__}; alias_groups, in ms")
    print(f"{'':<26}{SMALL:>8,}{LARGE:>8,}{'growth':>8}  safetensors at {LARGE:,} (by span only)")
    missed = []
    for name, make in WORKLOADS.items():
        small, large = (dict(enumerate(make(count))) for count in (SMALL, LARGE))
        rounds = [  # The three take turns, so that all meet the same noise.
            (
                mean_seconds(tse.alias_groups, small, calls=LARGE // SMALL),
                mean_seconds(tse.alias_groups, large),
                mean_seconds(_find_shared_tensors, large),
            )
            for _ in range(ROUNDS)
        ]
        small_s, large_s, peer_s = map(statistics.median, zip(*rounds, strict=True))
        growth = large_s / small_s
        ours = f"{small_s * 1e3:>8.0f}{large_s * 1e3:>8.0f}{growth:>7.1f}x"
        print(f"{name:<26}{ours}{peer_s * 1e3:>8.0f}")
        if large_s >= MAX_SECONDS or growth > MAX_GROWTH:
            missed.append(name)

    x = torch.empty(1024, 1024)
    for name, pair in {"two rows": (x[0], x[1]), "two columns": (x[:, 0], x[:, 1])}.items():
        seconds = mean_seconds(tse.shares_memory, *pair, calls=10_000)
        print(f"shares_memory of {name}: {seconds * 1e6:.0f} us")
    if missed:
        raise SystemExit(f"missed the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
