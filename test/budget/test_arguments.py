"""What a limit and the other arguments may look like."""

import copy
import pickle
from fractions import Fraction

import pytest
import torch

import torch_storage_ext as tse
from budget_support import needs_replay
from offload_support import chain, leaf
from torch_storage_ext.offload._arguments import parse_limit

GIB = 2**30


@pytest.mark.parametrize(
    ("limit", "nbytes"),
    [
        ("20GiB", 20 * GIB),
        ("1.5 GB", 1_500_000_000),
        (" 512 mib\n", 512 << 20),
        ("1\N{NO-BREAK SPACE}TiB", 1024 * GIB),
        (".5kB", 500),
        ("64M", 64_000_000),
        ("64m", 64_000_000),
        ("0.0625G", 62_500_000),
        ("64Mi", 64 << 20),
        ("80%", Fraction(4, 5)),
        ("12.5 %", Fraction(1, 8)),
        ("4096", 4096),
        ("0", 0),
        (2e9, 2_000_000_000),
        (12345, 12345),
        (None, None),
    ],
)
def test_limit_is_read_as_bytes(limit, nbytes):
    assert parse_limit(limit) == nbytes


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        *(
            (text, ValueError)
            for text in (
                "20GIGS",
                "20i",
                "-1GB",
                "1,5GB",
                "",
                "GiB",
                "0.5",
                "101%",
                "%",
                "9" * 9999,
            )
        ),
        *((number, ValueError) for number in (-1, 0.8, float("nan"), float("inf"))),
        *((other, TypeError) for other in (True, [1], b"1GB")),
    ],
)
def test_bad_limit_fails_at_construction_with_the_allowed_forms(limit, error):
    with pytest.raises(
        error, match=r'limit must be a whole number of bytes, text such as "20GiB"'
    ) as caught:
        tse.MemoryBudget(limit)
    assert str(caught.value).endswith(f"not {limit!r}")


@pytest.mark.parametrize(("limit", "share"), [(1.0, "100%"), ("1.0", "100%"), (0.8, "80%")])
def test_fraction_is_refused_with_the_share_that_was_meant(limit, share):
    with pytest.raises(ValueError, match=f'^write "{share}" for that share'):
        tse.MemoryBudget(limit)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"recompute": "no"}, TypeError, "recompute must be True or False, not 'no'"),
        ({"offload": 0}, TypeError, "offload must be True or False"),
        ({"min_bytes": -1}, ValueError, "min_bytes must be a whole number, at least 0"),
        ({"host_bytes": "1GB"}, TypeError, "host_bytes must be a whole number"),
        ({"directory": "/no/such/place"}, FileNotFoundError, "spill files.*/no/such/place"),
    ],
)
def test_other_bad_argument_fails_at_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        tse.MemoryBudget("1GiB", **arguments)


@needs_replay
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_module_that_holds_a_budget_can_be_copied(duplicate):
    module = torch.nn.Identity()
    module.budget = tse.MemoryBudget(0, offload=False, min_bytes=0)
    budget = duplicate(module).budget
    with budget:
        loss = chain(leaf("cpu", 1024), 8)
    loss.backward()
    assert budget.stats.bytes_recomputed > 0 == budget.stats.bytes_offloaded
    assert module.budget.stats == tse.OffloadStats()
