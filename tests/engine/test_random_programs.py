"""These are a seeded few of the random programs that `make fuzz` draws by the thousand."""

import dataclasses

import pytest
from fuzz import missed_pairs, reached_by

from backthrough.engine.cpu import backend
from backthrough.engine.cpu.codegen.target import host

SEEDS = 24, 30, 33, 46, 143, 256, 388, 407, 461


@pytest.mark.slow
@pytest.mark.float64_kernels
def test_seeded_programs_are_right_and_reach_every_pair_of_strategies(monkeypatch):
    # The strategies depend on the width of a vector.
    monkeypatch.setattr(backend, "host", lambda: dataclasses.replace(host(), lanes=16))
    assert not missed_pairs(list(map(reached_by, SEEDS)))
