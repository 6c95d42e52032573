"""Random steps with axes match float64 in every type and width of vector, and stay inside their buffers.

BACKTHROUGH_RANDOM_STEPS=N draws N steps for each test.
"""

import dataclasses
import os
import random
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from layer_checks import assert_close, floats_in, guarded, launches, plain_scan, threads, uneven_sum
from random_steps import RandomStep, StepWithOtherStates
from torch.utils._pytree import tree_leaves, tree_map

import backthrough as bt
from backthrough.engine.cpu import backend
from backthrough.engine.cpu.codegen.target import host
from backthrough.engine.tracing.calls import NOISE
from backthrough.engine.tracing.rewriting import REWRITES
from backthrough.engine.trial.plain import InPrecision
from backthrough.engine.trial.sequences import Arguments
from backthrough.nn.scanning import record_scan

pytestmark = [pytest.mark.float64_kernels, pytest.mark.filterwarnings("error:Running on the reference loop")]


def random_cases(count):
    count = int(os.environ.get("BACKTHROUGH_RANDOM_STEPS", count))
    cases = given(seed=st.integers(0, 10**6), batch=st.sampled_from([3, 1, 4, 19]), reverse=st.booleans())
    return lambda test: pytest.mark.slow(settings(max_examples=count, phases=[Phase.generate])(cases(test)))


def trained(scan, step, example, dtype, placed=lambda tensor: tensor):
    """Return a seeded scan's results and all gradients, in float64. `placed` may move each float to other memory."""

    def leaf(tensor):
        if tensor.is_complex():
            return tensor.to(dtype.to_complex()).detach().requires_grad_()
        return placed(tensor.to(dtype)).detach().requires_grad_() if tensor.is_floating_point() else tensor

    def real(tensor):
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    for weight in step.parameters():  # In place, as the step's closures hold its weights.
        weight.data = placed(weight.data.to(dtype))
    example = tree_map(leaf, example)
    torch.manual_seed(0)
    results = list(map(real, tree_leaves(scan(step, *example))))
    sources = [each for each in (*tree_leaves(example), *step.parameters()) if each.requires_grad]
    gradients = torch.autograd.grad(uneven_sum(results), sources, materialize_grads=True)
    return [real(each).detach().double() for each in (*results, *gradients)]


def exact_results(step, example, reverse):
    """Run the plain loop in float64 on float32's noise. A chain that blows rounding errors up is passed over."""
    scan = partial(plain_scan, reverse=reverse)
    with InPrecision(torch.float64, torch.float32):
        exact = trained(scan, step, example, torch.float64)
    try:
        assert_close(trained(scan, step, example, torch.float32), exact, 2e-5)
    except AssertionError:
        assume(False)
    return exact


@pytest.mark.parametrize(
    ("lanes", "dtype"), [(4, "float32"), (8, "float32"), (16, "float32"), (16, "float64")]
)
@random_cases(5)
def test_a_random_step_matches_float64(lanes, dtype, seed, batch, reverse):
    torch.manual_seed(seed)
    step, dtype = StepWithOtherStates(random.Random(f"{lanes} {dtype} {seed}"), batch), getattr(torch, dtype)
    example, target = step.example(3), dataclasses.replace(host(), lanes=lanes)
    expected, tolerance = exact_results(step, example, reverse), 1e-4
    if dtype is torch.float64:  # It draws other noise. Stirling's series for lgamma sets the tolerance.
        expected, tolerance = trained(partial(plain_scan, reverse=reverse), step, example, dtype), 1e-9
    with patch.object(backend, "host", lambda: target), guarded() as fenced, threads(2), launches() as calls:
        found = trained(partial(bt.scan, reverse=reverse), step, example, dtype, fenced)
    assert calls.call_count == 2
    assert_close(found, expected, tolerance)


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "autocast"])
@random_cases(2)
def test_a_random_step_in_a_narrow_type_misses_float64_by_a_few_roundings(kind, seed, batch, reverse):
    torch.manual_seed(seed)
    narrow = torch.float16 if kind == "float16" else torch.bfloat16
    step = RandomStep(random.Random(f"{kind} {seed}"), batch)
    step.to(narrow)  # Every type then holds the same weights and data.
    example = tree_map(lambda each: each.to(narrow), step.example(3))
    expected = exact_results(step, example, reverse)

    def scan(*arguments):
        with torch.autocast("cpu") if kind == "autocast" else nullcontext():
            return bt.scan(*arguments, reverse=reverse)

    with launches() as calls:
        found = trained(scan, step, example, torch.float32 if kind == "autocast" else narrow)
    assert calls.call_count == 2
    assert_close(found, expected, 8 * torch.finfo(narrow).eps)


@random_cases(3)
def test_a_random_step_gives_each_samples_gradients_under_vmap(seed, batch, reverse):
    torch.manual_seed(seed)
    step = RandomStep(random.Random(f"vmap {seed}"), batch)
    examples = [step.example(3) for _ in range(2)]
    expected = [exact_results(step, example, reverse) for example in examples]

    def loss(state, xs):
        results = floats_in(bt.scan(step, state, xs, reverse))
        return uneven_sum(results), results

    with launches() as calls:
        gradients, results = torch.vmap(torch.func.grad(loss, (0, 1), has_aux=True))(
            *map(torch.stack, zip(*examples, strict=True))
        )
    assert calls.called
    for k, own in enumerate(expected):
        found = [each[k] for each in (*results, *gradients)]
        assert_close(found, own[: len(found)])


@pytest.mark.slow
def test_random_steps_draw_every_operator_that_has_a_formula():
    names = set()
    for seed in range(400):
        step = StepWithOtherStates(random.Random(seed), batch=3, moves=3)
        state, xs = step.example(1)

        def flat(x, *states, step=step, state=state):
            return tree_leaves(step(dict(zip(state, states, strict=True)), x))

        calls = record_scan(flat, step, Arguments([xs], (), [*state.values()], []), []).calls
        names |= {call.op.overloadpacket.__name__ if call.name == NOISE else call.name for call in calls}
    # A trace takes one matrix, and so no batch.
    assert {*REWRITES, "uniform_", "normal_", "exponential_", "bernoulli_", "_to_dense"} - names == {"trace"}
