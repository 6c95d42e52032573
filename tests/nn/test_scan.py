"""`bt.scan` against a loop that is written out here, in float64."""

import re
import warnings
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import paper_steps
import pytest
import torch
from layer_checks import (
    assert_close,
    assert_scan_matches,
    guarded,
    launches,
    plain_scan,
    scan_results,
    threads,
)
from loop_steps import LOOPS
from paper_steps import B, H, T
from torch import nn
from torch.nn import functional

import backthrough as bt
from backthrough.engine.cpu import launch

pytestmark = pytest.mark.filterwarnings("error:Running on the reference loop")

SMALL = {
    "selective": {"channels": 40, "order": 16},
    "delta": {"heads": 2, "width": 19},
    "bucket": {"members": 5},
    "gated": {"width": 21},
    "biquad": {},
}


class Holding(nn.Module):
    """A module of a function and the weights that it takes first."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, state, x):
        return self.function(tuple(self.weights), state, x)


def loop_step(name, batch, steps):
    loop = LOOPS[name](batch, steps, **SMALL[name])
    return Holding(partial(loop.step, torch), *loop.parameters), loop.state, loop.xs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", LOOPS)
def test_the_five_loops_match_float64_and_compile_once(name):
    with guarded(), threads(2):
        assert_scan_matches(*loop_step(name, 19, 70))
    with guarded(), patch.object(launch, "Kernel", side_effect=AssertionError("compiled again")):
        for batch, steps in (1, 1), (16, 32), (2, 33):
            assert_scan_matches(*loop_step(name, batch, steps), reverse=True)


@pytest.mark.parametrize("name", ["selective", "biquad"])
@pytest.mark.parametrize("reverse", [False, True])
def test_each_sequence_runs_as_it_would_alone_and_padding_is_never_read(name, reverse):
    lengths = [70, 0, 33, 32, 1, 64, 70]
    step, state, xs = loop_step(name, len(lengths), 70)
    for x in xs:
        x[torch.arange(70)[:, None] >= torch.tensor(lengths)] = torch.nan

    def one_by_one(step, state, xs):
        parts = []
        for b, length in enumerate(lengths):
            weights = [w[b : b + 1] if name == "biquad" else w for w in step.weights]
            first, own = tuple(s[b : b + 1] for s in state), tuple(x[: max(length, 1), b : b + 1] for x in xs)
            last, ys = plain_scan(partial(step.function, weights), first, own, reverse)
            ys = torch.cat(
                [ys[:length].detach() if not length else ys, ys.new_zeros(70 - length, *ys.shape[1:])]
            )
            parts.append((*(last if length else first), ys))
        *last, ys = zip(*parts, strict=True)
        return tuple(map(torch.cat, last)), torch.cat(ys, 1)

    expected = scan_results(one_by_one, step, state, xs, torch.float64)
    scan = partial(bt.scan, reverse=reverse, lengths=lengths)
    with guarded(), threads(2), launches() as calls:
        assert_close(scan_results(scan, step, state, xs), expected)
        assert_close(scan_results(scan, step, state, xs, torch.float64, plain=True), expected)
    assert calls.call_count == 2


def test_a_large_state_is_saved_only_now_and_then():
    step, state, xs = loop_step("selective", 2, 320)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        bt.scan(step, state, xs)
    assert sum(sizes) - sum(x.numel() for x in xs) < 320 * state[0].numel() / 8


@pytest.mark.parametrize("kind", paper_steps.STEPS)
def test_steps_from_papers_compile(kind):
    step = kind()
    with guarded():
        assert_scan_matches(step, *step.example())


def noisy(weights, h, x):
    h = functional.dropout(h * weights[0], 0.3) + torch.randn(h.shape[-1]) * torch.rand_like(h)
    return torch.bernoulli(torch.sigmoid(x)) * h.tanh() + x, h


@pytest.mark.parametrize("reverse", [False, True])
def test_a_seed_gives_the_noise_that_the_loop_draws(reverse):
    zoneout = paper_steps.Zoneout()
    for step, example in (
        (zoneout, zoneout.example()),
        (Holding(noisy, torch.rand(H)), (torch.randn(B, H), torch.randn(T, B, H))),
    ):
        found = []
        with launches() as calls:
            for scan in bt.scan, plain_scan:
                torch.manual_seed(1)
                found.append([scan_results(partial(scan, reverse=reverse), step, *example), torch.rand(3)])
        assert calls.call_count == 2
        assert_close(*found)


def counter(weights, state, x):
    h, t = state
    return (h * weights[0] + torch.sin(t * x[1]) * x[0], t + 1), (t, h > 0)


FORMS = {
    "no batch": (lambda w, h, x: (torch.tanh(w[0] @ h + w[1] @ x), h @ h), [(4, 4), (4, 3)], (4,), (3,)),
    "a scalar": (lambda w, h, x: (h * w[0] + x, None), [()], (), ()),
    "layers first": (lambda w, h, x: (torch.stack([h[1] + x, h[0] @ w[0]]), h), [(4, 4)], (2, 3, 4), (3, 4)),
    "across the batch": (lambda w, h, x: (h - h.mean(0) * w[0] + x, h.sum()), [(4,)], (3, 4), (3, 4)),
    "equal sizes": (lambda w, h, x: ((h * w[0] + w[1][:, None] + x).tanh(), h), [(4,), (4,)], (4, 4), (4,)),
    "work on inputs alone": (
        lambda w, h, x: (h / 2 + (x * w[0]).sort().values - x.mean(0), w[0]),
        [(4,)],
        (3, 4),
        (3, 4),
    ),
    "filtering": (
        lambda w, p, x: (w[0] @ p @ w[0].T / 2 + x[:, :, None] * x[:, None], p.diagonal(0, 1, 2)),
        [(2, 2)],
        (5, 2, 2),
        (5, 2),
    ),
}


@pytest.mark.parametrize(("function", "weights", "state", "x"), FORMS.values(), ids=FORMS)
def test_the_batch_is_found_or_done_without(function, weights, state, x):
    step = Holding(function, *(torch.randn(shape) / 2 for shape in weights))
    assert_scan_matches(step, torch.randn(state), torch.randn(5, *x))


def test_a_layer_that_reads_only_the_input_runs_before_the_loop():
    step = Holding(
        lambda weights, h, x: (h / 2 + step.words(x.permute(2, 0, 1))[0][-1] + step.taps(x).amax(-1), h)
    )
    step.words, step.taps = nn.GRU(2, 4), nn.Conv1d(2, 4, 3)
    assert_scan_matches(step, torch.randn(3, 4), torch.randn(5, 3, 2, 6))


def test_layers_and_scans_inside_a_step_become_part_of_it():
    def function(weights, h, x):
        context = step.layer(weights[0])[0][-1]
        h, _ = bt.scan(lambda h, _: ((h * context + x).tanh(), None), h, 2)
        return h, h

    step = Holding(function, torch.randn(3, 1, 4))
    step.layer = bt.nn.Recurrent("gru", 4, 4)
    example = step, torch.randn(3, 4), torch.randn(5, 3, 4)
    with launches() as calls:
        found = scan_results(bt.scan, *example)
    assert calls.call_count == 2
    assert_close(found, scan_results(plain_scan, *example, plain=True))


def test_a_clock_and_its_times_belong_to_every_sequence():
    xs = torch.randn(T, B, H), torch.rand(T)
    assert_scan_matches(Holding(counter, torch.rand(H)), (torch.randn(B, H), torch.tensor(0.5)), xs)


class Pair(NamedTuple):
    position: torch.Tensor
    speed: torch.Tensor


def test_a_count_of_steps_and_the_forms_that_come_back():
    def step(state, x):
        assert x is None
        return Pair(state.position + state.speed, state.speed), {"at": [state.position], "none": None}

    with launches() as calls:
        last, ys = bt.scan(step, Pair(torch.zeros(2), torch.tensor([1.0, -2.0])), 3)
    assert calls.call_count == 1 and last.position.tolist() == [3, -6]
    assert ys["none"] is None and ys["at"][0].tolist() == [[0, 0], [1, -2], [2, -4]]
    last, ys = bt.scan(step, last, 0)
    assert last.position.tolist() == [3, -6] and ys["at"][0].shape == (0, 2)


def test_what_a_closure_reads_is_read_anew_and_gets_its_gradient():
    weight = torch.tensor([0.5, 2.0], requires_grad=True)
    with launches() as calls:
        for rate in 1.0, 3.0:
            decay = weight * 1.0
            last, _ = bt.scan(lambda h, _: (h * decay * rate, None), torch.ones(2), 3)  # noqa: B023
            assert_close(
                [last, *torch.autograd.grad(last.sum(), weight)],
                [(weight * rate) ** 3, 3 * rate**3 * weight**2],
            )
    assert calls.call_count == 4


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Binarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 1] = 0
        return gradient


class Swish(torch.autograd.Function):
    """It saves its result, and has two arguments."""

    @staticmethod
    def forward(ctx, x, gain):
        y = gain * x.sigmoid()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y * (1 - x.sigmoid()), gradient * x.sigmoid()


def test_custom_functions_keep_their_own_first_and_second_derivatives():
    def function(weights, h, x):
        with torch.no_grad():
            scale = h.abs().amax(-1, keepdim=True) + 1
        h = Swish.apply(Reversed.apply(h / scale), x) + Binarised.apply(h) * Binarised.apply(weights[0])
        return h, h

    def penalty(scan, step, state, xs):
        (slope,) = torch.autograd.grad(scan(step, state, xs)[1].square().sum(), xs, create_graph=True)
        return slope

    example = Holding(function, torch.randn(H)), torch.randn(B, H), torch.randn(3, B, H)
    assert_scan_matches(*example)
    assert_close(
        scan_results(partial(penalty, bt.scan), *example),
        scan_results(partial(penalty, plain_scan), *example, torch.float64),
    )


def test_second_derivatives_pass_through_axes():
    def slopes(scan, step, state, xs):
        return torch.autograd.grad(
            scan(step, state, xs)[1].square().sum(), [*step.parameters()], create_graph=True
        )

    step = paper_steps.MassConserving()
    example = step, *step.example()
    assert_close(
        scan_results(partial(slopes, bt.scan), *example),
        scan_results(partial(slopes, plain_scan), *example, torch.float64),
    )


def changes_a_view(h, x):
    h = h + x
    h.T[0] *= 2
    return h, h


def writes_through_numpy(h, x):
    gain = torch.zeros(4)
    gain.numpy()[:] = 2
    return h * gain + x, h


def changes_a_custom_result(h, x):
    return Reversed.apply(h + x).clone().mul_(2) + Binarised.apply(h).mul_(2), h


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda h, x: (x + h.argsort(1), h), "calls sort"),
        (lambda h, x: (x + (h.argmax(1, keepdim=True) >> 1), h), "makes integers with"),
        (lambda h, x: (torch.fft.fft(h + x).real / 4, h), "on complex numbers"),
        (lambda h, x: (x + h if h.sum() > 0 else x - h, h), "branches on its data"),
        (lambda h, x: (torch.cat([h, x], 1), h[:, -1]), "changes the form, shape or type"),
        (lambda h, x: (Clipped.apply(h) + x, h), "not a product with a slope"),
        (lambda h, x: (nn.Parameter(h) + x, h), "wraps its data|not one of"),
        (changes_a_view, "changing a view"),
        (writes_through_numpy, "hands out the memory"),
        (changes_a_custom_result, "result of a custom"),
    ],
)
def test_anything_else_warns_once_and_runs_as_a_loop(function, cause):
    example = Holding(lambda weights, h, x: function(h, x)), torch.randn(3, 4), torch.randn(5, 3, 4)
    with warnings.catch_warnings(record=True, action="always") as caught, launches() as calls:
        found = [scan_results(bt.scan, *example) for _ in range(2)]
    assert (len(caught), calls.call_count) == (1, 0) and re.search(cause, str(caught[0].message))
    assert_close(found, [scan_results(plain_scan, *example)] * 2)


def test_side_effects_happen_once_a_step():
    kept, cell = [], nn.GRUCell(2, 3)

    def keeps(h, x):
        kept.append(h)
        return h + x, None

    with pytest.warns(UserWarning, match="at every step"):
        bt.scan(keeps, torch.zeros(2), torch.ones(5, 2))
    assert [h[0] for h in kept] == [0, 1, 2, 3, 4]
    cell.register_forward_hook(lambda *_: kept.append(None))
    with pytest.warns(UserWarning, match="hooks"):
        bt.scan(lambda h, x: (cell(x, h), None), torch.zeros(1, 3), torch.ones(5, 1, 2))
    assert len(kept) == 10


def test_other_types_and_states_run_as_a_loop():
    cell, xs = nn.GRUCell(2, 3), torch.randn(5, 4, 2)
    with pytest.warns(UserWarning, match="not made of tensors"):
        assert_close(
            bt.scan(lambda h, x: (cell(x, h), None), None, xs)[0],
            plain_scan(lambda h, x: (cell(x, h), x), None, xs)[0],
        )
    with pytest.warns(UserWarning, match="float64"):
        assert_close(bt.scan(lambda h, x: (h + x, h + x), xs[0].double() * 0, xs.double())[1], xs.cumsum(0))


def test_scan_works_inside_pytorchs_own_tools():
    step = paper_steps.RealGatedLinear()
    state, xs = step.example()

    def loss(xs):
        return bt.scan(step, state, xs)[1].square().sum()

    expected = torch.func.grad(lambda xs: plain_scan(step, state, xs)[1].square().sum())(xs)
    checkpointed = partial(torch.utils.checkpoint.checkpoint, loss, use_reentrant=False)
    for function in torch.compile(loss, backend="eager"), checkpointed:
        with launches() as calls:
            assert_close(torch.autograd.grad(function(xs.requires_grad_()), xs), [expected])
        assert calls.call_count >= 2
    with launches() as calls:
        assert_close(torch.func.grad(loss)(xs), expected)
    assert calls.called
    with torch.inference_mode(), launches() as calls:
        assert_close(bt.scan(step, state, xs), plain_scan(step, state, xs))
    assert calls.call_count == 1


@pytest.mark.parametrize(
    ("step", "xs", "lengths", "message"),
    [
        (lambda h, x: h + x, torch.ones(5, 3), None, "must return a pair"),
        (lambda h, x: (h, h), (torch.ones(5, 3), torch.ones(4, 3)), None, r"one number of steps.*\[4, 5\]"),
        (lambda h, x: (h, h), None, None, "one number of steps"),
        (lambda h, x: (h, h), [1, 2], None, "must hold tensors"),
        (lambda h, x: (h, h), torch.ones(5, 3), [1, 2, 6], "lengths must lie in 0 to 5"),
        (lambda h, x: (h, h), torch.ones(5), [1, 2, 3], "step's x needs a first axis"),
        (lambda h, x: (h, h.sum()), torch.ones(5, 3), [1, 2, 3], "step's y needs a first axis"),
    ],
)
def test_mistakes_are_named(step, xs, lengths, message):
    with pytest.raises(bt.InputError, match=message):
        bt.scan(step, torch.zeros(3), xs, lengths=lengths)
