"""Unmodified libraries under `patch()`. They need the environment of scripts/bench_libraries.py."""

from functools import partial

import pytest

import bench_libraries as libraries
from helpers import relative_error

CASES = {
    "fastembed": libraries.fastembed,
    "piper": libraries.piper,
    "silero_vad": libraries.silero,
    "optimum": libraries.optimum,
    "optimum with binding": partial(libraries.optimum, binding=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_library_gives_the_same_results(case):
    pytest.importorskip(case.split()[0])
    ours, stats = libraries.settled(CASES[case], lambda work: [work(n) for n in (0, 1, 2)])
    assert relative_error(ours(4), CASES[case]()(4)) < 1e-3
    assert bool(stats()["trials"]) == ("binding" not in case)
