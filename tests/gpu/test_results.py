"""Outputs and all gradients match float64. BACKTHROUGH_RANDOM_STEPS=N draws N random steps."""

import os
import random
from functools import partial

import pytest
import torch
from gpu_checks import DEVICE, Stepper, assert_layer_matches, assert_scan_matches, kernels_watched, moved
from layer_checks import assert_close, plain_scan, random_state, results_and_gradients, scan_results
from loop_steps import LOOPS
from random_steps import RandomStep
from torch.nn.utils.rnn import pack_sequence

import backthrough as bt
from backthrough.cells import CELLS
from backthrough.engine.gpu.writer import FORMS
from backthrough.engine.ir.operations import Pointwise

pytestmark = [
    pytest.mark.usefixtures("no_trial"),
    pytest.mark.filterwarnings("error:Running on the reference loop", "ignore::RuntimeWarning"),
]

SMALL = {
    "selective": {"channels": 5, "order": 3},
    "delta": {"heads": 2, "width": 5},
    "bucket": {"members": 3},
    "gated": {"width": 37},
    "biquad": {},
}
OPTIONS = {"mlstm": {"head_size": 3}, "deltanet": {"head_size": 3}, "mamba": {"state_size": 3}}


def layer_of(cell, hidden=5, **options):
    torch.manual_seed(0)
    layer = bt.nn.Recurrent(cell, 3, hidden, **OPTIONS.get(cell, {}), **options)
    for weight in layer.parameters():
        weight.data += torch.randn_like(weight) / 10  # Some start at zero, and would hide a fault.
    return layer


@pytest.mark.parametrize("cell", CELLS)
def test_a_built_in_cell_with_lengths_resets_and_both_directions(cell):
    layer, lengths = layer_of(cell, bidirectional=True), [3, 0, 4]
    x, resets = torch.randn(4, 3, 3), torch.zeros(4, 3, dtype=torch.bool)
    x[3:, 0], x[:, 1], resets[2, 2] = torch.nan, torch.nan, True
    assert_layer_matches(layer, x, random_state(layer, 3), lengths, resets)


@pytest.mark.parametrize("cell", ["peephole", "lru", "mlstm", "deltanet", "mamba"])
def test_a_plain_call_with_and_without_gradients(cell):
    layer, x = layer_of(cell, hidden=6, batch_first=True), torch.randn(2, 3, 3)
    assert_layer_matches(layer, x)
    assert layer.explain().startswith("Fused") and "Triton" in bt.explain(layer)
    with torch.inference_mode():
        with kernels_watched():
            found = layer(moved(x))
        with bt.reference():
            assert_close(found, layer(moved(x)))


def test_packed_sequences():
    packed = pack_sequence([torch.randn(n, 3) for n in (2, 3, 1)], enforce_sorted=False).to(DEVICE)
    layer = layer_of("mingru", bidirectional=True).to(DEVICE)
    with kernels_watched():
        found = results_and_gradients(layer, packed)
    assert_close(found, results_and_gradients(layer.double(), packed))


def test_recurrent_dropout_and_a_trace():
    layer, x = layer_of("gru", recurrent_dropout=0.4).to(DEVICE), moved(torch.randn(3, 2, 3))
    results = []
    for path in kernels_watched(), bt.reference():
        torch.manual_seed(1)
        with path:
            results.append(results_and_gradients(layer, x, call=layer.trace))
    assert_close(*results)


@pytest.mark.parametrize(("steps", "batch", "lengths"), [(0, 2, None), (2, 0, None), (2, 2, [0, 0])])
def test_a_call_with_nothing_to_do(steps, batch, lengths):
    layer = layer_of("mingru").to(DEVICE)
    arguments = moved((torch.randn(steps, batch, 3), random_state(layer, batch), lengths))
    found = results_and_gradients(layer, *arguments)
    assert_close(found, results_and_gradients(layer.double(), *arguments))


@pytest.mark.parametrize("name", LOOPS)
def test_the_five_loops(name):
    torch.manual_seed(0)
    loop = LOOPS[name](batch=3, steps=4, **SMALL[name])
    step = Stepper(partial(loop.step, torch), *loop.parameters)
    assert_scan_matches(step, tuple(state + torch.rand_like(state) for state in loop.state), loop.xs)


def test_sums_across_units_that_are_too_many_for_one_program():
    torch.manual_seed(0)
    loop = LOOPS["selective"](batch=1, steps=2, channels=70, order=15)
    assert_scan_matches(Stepper(partial(loop.step, torch), *loop.parameters), loop.state, loop.xs)


def test_a_state_that_is_picked_from_more_often_than_it_has_columns():
    def step(_, state, x):
        h, wide = state
        return (h.flip(-1).tanh() + wide[:, 1::3] * x, wide / 2 + h.roll(1, -1).repeat(1, 3)), h

    torch.manual_seed(0)
    with kernels_watched() as started:
        assert_scan_matches(Stepper(step), (torch.randn(3, 4), torch.randn(3, 12)), torch.randn(3, 3, 4))
    assert any("[LANES * " in source.text and source.lanes > 1 for source in started)


@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKTHROUGH_RANDOM_STEPS", 20))))
def test_a_random_step(seed):
    torch.manual_seed(seed)
    step, reverse = RandomStep(random.Random(seed), batch=(3, 1, 2)[seed % 3]).to(DEVICE), seed % 2 == 1
    example = moved(step.example(2))
    loop = partial(scan_results, partial(plain_scan, reverse=reverse), step, *example)
    try:
        assert_close(loop(torch.float32), loop(torch.float64), 2e-5)
    except AssertionError:
        pytest.skip("PyTorch's own float32 is far from its float64 on this chain")
    assert_scan_matches(step, *example, reverse)


def test_every_pointwise_operation():
    def step(_, h, x):
        a = h * x
        terms = a.sin(), a.cos(), a.atan(), a.erf(), a.expm1(), a.exp(), a.sigmoid(), (3 * a).round(), -a
        terms += (a * a).log1p(), (1 + a * a).log(), (1 + a * a).sqrt(), (1 + a * a) ** x, x / (2 + a.tanh())
        terms += torch.where(a <= 0.1, a, a.detach() * a), (a < x).float(), (a.round() == 0).float()
        return sum(terms) / 10, terms

    torch.manual_seed(0)
    assert set(FORMS) == set(Pointwise)
    assert_scan_matches(Stepper(step), torch.randn(2, 5), torch.randn(2, 2, 5))


def test_states_that_swap_or_lag():
    def step(_, state, x):
        a, b, old, older = state
        return (b, a, (old * 0).detach() + a * x, x.sin()), old + older * b

    torch.manual_seed(0)
    for reverse in False, True:
        assert_scan_matches(Stepper(step), tuple(torch.randn(4, 2, 3)), torch.randn(3, 2, 3), reverse)


def test_a_maximum_keeps_nan_and_shares_its_gradient_among_ties():
    step = Stepper(lambda _, h, x: (h + (h * x).amax(-1, True), h))
    h, xs = torch.ones(2, 3), torch.tensor([2.0, -1, 2]).repeat(2, 2, 1)
    assert_scan_matches(step, h, xs)
    xs[0, 1, 1] = torch.nan
    with kernels_watched():
        assert bt.scan(step, *moved((h, xs)))[0].isnan().tolist() == [[False] * 3, [True] * 3]


def test_a_second_derivative():
    def curvature(layer, x):
        (slope,) = torch.autograd.grad(layer(x.requires_grad_())[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    layer, x = layer_of("mingru").to(DEVICE), moved(torch.randn(3, 2, 3))
    with kernels_watched():
        found = curvature(layer, x)
    assert_close(found, curvature(layer.double(), x.detach().double()))
