"""Collectives, DistributedDataParallel and sharding on two ranks. The cases are in ranks.py."""

import json
import socket

import pytest

from subclass import ranks
from support import run_python


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    store_file = tmp_path_factory.mktemp("ranks") / "store"
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return json.loads(run_python(ranks.__file__, store_file, env=loopback).stdout.splitlines()[-1])


@pytest.mark.parametrize("case", [case.__name__ for case in ranks.CASES])
def test_on_two_ranks(failures, case):
    for of_rank in failures:
        assert of_rank[case] is None, of_rank[case]
