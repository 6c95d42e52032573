"""Random steps with axes match float64 in every width of vector, and stay inside their buffers.

BACKTHROUGH_RANDOM_STEPS=N draws N steps for each width.
"""

import dataclasses
import os
import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from layer_checks import assert_close, assert_scan_matches, guarded, plain_scan, scan_results, threads
from random_steps import ALL_MOVES, RandomStep

from backthrough.engine.cpu import backend
from backthrough.engine.cpu.codegen.target import host


def is_well_conditioned(step, state, xs, reverse):
    """Some chains blow rounding errors up, so that PyTorch's own float32 is far from its float64."""
    scan = partial(plain_scan, reverse=reverse)
    try:
        assert_close(
            *(scan_results(scan, step, state, xs, dtype) for dtype in (torch.float32, torch.float64)), 2e-5
        )
    except AssertionError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.filterwarnings("error:Running on the reference loop")
@settings(max_examples=int(os.environ.get("BACKTHROUGH_RANDOM_STEPS", 5)), phases=[Phase.generate])
@given(seed=st.integers(0, 10**6), batch=st.sampled_from([3, 1, 4, 19]), reverse=st.booleans())
def test_a_random_step_matches_float64(lanes, seed, batch, reverse):
    torch.manual_seed(seed)
    step = RandomStep(random.Random(f"{lanes} {seed}"), batch, kinds=ALL_MOVES)
    example = step.example(3)
    assume(is_well_conditioned(step, *example, reverse))
    target = dataclasses.replace(host(), lanes=lanes)
    with patch.object(backend, "host", lambda: target), guarded() as fenced, threads(2):
        for weight in step.parameters():
            weight.data = fenced(weight)
        assert_scan_matches(step, *map(fenced, example), reverse)
