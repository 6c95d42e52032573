"""Float64 runs on kernels of its own. Narrower types are computed in float32, no worse than PyTorch computes them."""

import copy
import dataclasses
import math
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from layer_checks import floats_in, guarded, launches, plain_scan, twins, uneven_sum, untried
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import backthrough as bt
from backthrough.engine.cpu import backend
from backthrough.engine.cpu.codegen.target import host
from backthrough.structure import Recursive, from_nested

pytestmark = [pytest.mark.float64_kernels, pytest.mark.filterwarnings("error:Running on the reference loop")]

FUNCTIONS = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.sigmoid, torch.tanh, torch.erf, torch.sin]
FUNCTIONS += [torch.cos, torch.atan, torch.sqrt, torch.round, torch.nan_to_num, lambda x: x * 0.1]


def trained(call, sources):
    results = floats_in(call())
    return [*results, *torch.autograd.grad(uneven_sum([y.double() for y in results]), sources)]


def gaps(found, expected):
    return torch.tensor(
        [(a.double() - b).abs().max() / b.abs().max() for a, b in zip(found, expected, strict=True)]
    )


def assert_exact(call, sources, other=None):
    with launches() as calls, guarded():
        found = trained(call, sources)
    with bt.reference():
        expected = trained(*other) if other else trained(call, sources)
    assert calls.called and all(each.dtype is torch.float64 for each in found)
    assert gaps(found, expected).max() < 1e-12


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_each_function_is_right_to_a_few_bits_from_tiny_to_huge(dtype):
    sizes = torch.cat([torch.logspace(-30, 2.8, 3000, dtype=dtype), torch.linspace(0, 7, 3000, dtype=dtype)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan, 1e6, 709.7], dtype=dtype)])
    with launches() as calls:
        _, found = bt.scan(
            lambda h, x: (h, [f(x + h) for f in FUNCTIONS]), x.new_zeros(1, 35), x.view(-1, 1, 35)
        )
    assert calls.called
    for function, ours in zip(FUNCTIONS, found, strict=True):
        expected = function(x) if function is torch.nan_to_num else function(x.double()).to(dtype)
        limits = torch.finfo(dtype)
        torch.testing.assert_close(
            ours.flatten(),
            expected,
            rtol=4 * limits.eps,
            atol=4 * limits.tiny,
            equal_nan=True,
            msg=partial("{}: {}".format, function),
        )


def test_gradcheck_passes_on_the_kernels():
    def run(weight, h, xs):
        return bt.scan(lambda h, x: (torch.tanh(h @ weight + x) * 0.1 + h.softmax(1), h.sin()), h, xs)

    given = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 3), (2, 3), (4, 2, 3))
    ]
    with launches() as calls:
        assert torch.autograd.gradcheck(run, given, atol=1e-8, rtol=1e-6)
    assert calls.call_count > 100


@pytest.mark.parametrize(
    ("kind", "sizes", "lanes"),
    [
        ("GRU", (7, 33), None),
        pytest.param("LSTM", (131, 230), None, marks=pytest.mark.slow),
        pytest.param("LSTM", (5, 19), 4, marks=pytest.mark.slow),
        pytest.param("RNN", (5, 21), 8, marks=pytest.mark.slow),
    ],
)
def test_a_drop_in_layer_in_float64_is_pytorchs(kind, sizes, lanes):
    ours, theirs = (layer.double() for layer in twins(kind, *sizes, bidirectional=True))
    x = pack_sequence([torch.randn(n, sizes[0], dtype=torch.float64) for n in (40, 31, 9, 9, 1)])
    with patch.object(backend, "host", lambda: dataclasses.replace(host(), lanes=lanes or host().lanes)):
        assert_exact(lambda: ours(x), [*ours.parameters()], (lambda: theirs(x), [*theirs.parameters()]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mlstm", "tree", "lanes"])
def test_cells_trees_and_narrow_steps_run_in_float64(kind):
    x = torch.randn(40, 19, 4, dtype=torch.float64, requires_grad=True)
    if kind == "tree":
        layer, forest = Recursive("child-sum", 4, 21).double(), from_nested([("f", ("g", "a", "b"), "a")])
        assert_exact(lambda: layer(forest, x[0, : len(forest.symbols)]), [x, *layer.parameters()])
    elif kind == "mlstm":
        layer = bt.nn.Recurrent(kind, 4, 64).double()
        assert_exact(lambda: layer(x), [x, *layer.parameters()])
    else:
        assert_exact(lambda: bt.scan(lambda h, x: ((0.3 * h + x).sin(), h), x[0, :, 0], x[..., 1]), [x])


def test_a_float64_result_may_be_changed_in_place():
    x = torch.ones(3, 2, 8, dtype=torch.float64, requires_grad=True)
    last, ys = bt.scan(lambda h, x: (h + x, h + x), torch.zeros(2, 8, dtype=torch.float64), x)
    (last.mul_(2).sum() + ys.mul_(3).sum()).backward()
    assert x.grad[:, 0, 0].tolist() == [11, 8, 5]


class Gated(nn.Module):
    def __init__(self, scan):
        super().__init__()
        self.scan, self.gate, self.read = scan, nn.Linear(16, 16), nn.Linear(16, 16)

    def step(self, h, x):
        h = torch.lerp(
            h, torch.tanh(self.read(x) + h @ self.read.weight).to(h.dtype), self.gate(h).sigmoid().to(h.dtype)
        )
        return h, self.gate(h)

    def forward(self, x):
        return self.scan(self.step, torch.zeros_like(x[0]), x)


def pair(kind):
    if kind == "scan":
        ours, theirs = Gated(bt.scan), Gated(plain_scan)
        theirs.load_state_dict(ours.state_dict())
        return ours, theirs
    return (layer := bt.nn.Recurrent("gru", 16, 16), layer) if kind == "cell" else twins(kind, 16, 16)


@pytest.mark.parametrize("kind", ["scan", "cell", "GRU", "LSTM", pytest.param("RNN", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "narrow", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow), "autocast"]
)
def test_a_narrow_type_gives_pytorchs_types_and_is_no_further_from_float64(kind, narrow):
    torch.manual_seed(0)
    dtype = torch.float32 if narrow == "autocast" else narrow
    (ours, theirs), x = (layer.to(dtype) for layer in pair(kind)), torch.randn(60, 8, 16).to(dtype)

    def run(layer, x):
        with torch.autocast("cpu") if narrow == "autocast" and x.dtype is dtype else nullcontext():
            results = layer(x)
        return trained(lambda: results, [*layer.parameters()])

    with launches() as calls:
        found = run(ours, x)
    with bt.reference():
        usual, exact = run(theirs, x), run(copy.deepcopy(theirs).double(), x.double())
    assert calls.call_count == 2 and [each.dtype for each in found] == [each.dtype for each in usual]
    assert gaps(found, exact).mean() <= gaps(usual, exact).mean()


def test_autocast_keeps_no_cast_of_ours():
    ours, x = Gated(bt.scan), torch.randn(5, 2, 16)
    with torch.autocast("cpu"):
        expected = ours.gate(x)
    for _ in range(2):
        with torch.autocast("cpu"):
            ours(x)
            assert torch.equal(ours.gate(x), expected)
        ours(x[:, :1])


def test_a_cast_that_is_meant_to_round_is_not_left_out():
    with pytest.warns(UserWarning, match="leaves float32"):
        last, _ = bt.scan(
            lambda h, x: ((h + x).bfloat16().float(), None), torch.zeros(1), torch.full((3, 1), 1.001)
        )
    assert last.item() == 3


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_cast_in_a_narrow_step_rounds_every_number_as_pytorch_does(narrow):
    # These are all numbers of the type, the ties between them, and the neighbours of those ties.
    own = torch.arange(-(2**15), 2**15).short().view(narrow).double().sort().values
    own = torch.cat([own, own[own.isfinite()][[0, -1]] * (1 + torch.finfo(narrow).eps / 2)]).sort().values
    ties = ((own[1:] + own[:-1]) / 2).float()
    x = torch.cat([own.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), ties * 1e3])
    x = x[~(x.abs() < 1e-37)]  # The kernels take the very smallest for zero.
    x = x[: len(x) // 16 * 16].view(-1, 1, 16)
    with launches() as calls:
        _, found = bt.scan(lambda h, x: (h, (x + h).to(narrow).float()), x.new_zeros(1, 16, dtype=narrow), x)
    assert calls.called
    torch.testing.assert_close(found, x.to(narrow).float(), rtol=0, atol=0, equal_nan=True)


def _lost_by_a_cast(h, x):
    return h, (x + h) - (x + h).bfloat16()


def _lost_by_a_write(h, x):
    kept = torch.zeros_like(h, dtype=torch.bfloat16)
    kept[:, 1:] = (x + h)[:, 1:]
    return h, (x + h) - kept


def _lost_by_a_sum(h, x):
    return h, (h.float() + x.bfloat16()) - (h.bfloat16() + x.bfloat16()).float()


@pytest.mark.parametrize("step", [_lost_by_a_cast, _lost_by_a_write, _lost_by_a_sum])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_step_can_measure_what_a_narrow_type_loses(step, autocast):
    first = torch.randn(3, 8).to(torch.float32 if autocast else torch.bfloat16)
    xs = torch.randn(6, 3, 8, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        with launches() as calls:
            found = bt.scan(step, first, xs)[1]
        expected = plain_scan(step, first, xs)[1]
    assert calls.called and expected.any() and torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), xs)[0] for each in (found, expected)))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_narrow_float_is_rounded_before_it_becomes_an_integer_or_a_mask(narrow):
    def step(h, x):
        bins = torch.zeros_like(h, dtype=torch.int32)
        bins[:, 1:] = (h * x)[:, 1:]
        return h, ((h * x).long(), bins, (h * x).bool())

    # In float32 some of these products lie just under a whole number, and the last are just over zero.
    first = torch.tensor([[0.7, 0.9, 0.1, 0.3, 1e-4]], dtype=narrow)
    xs = torch.tensor([*range(10, 200, 10), 1e-5], dtype=narrow).view(-1, 1, 1).repeat(1, 1, 5)
    with untried(), launches() as calls:
        found = bt.scan(step, first, xs)
    assert calls.called and not torch.equal(found[1][0], (first.float() * xs).long())
    torch.testing.assert_close(found, plain_scan(step, first, xs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("state", "bound", "start"),
    [
        (torch.float64, torch.float32, 10**9),
        (torch.float64, torch.float32, -(2**40)),
        (torch.bfloat16, torch.bfloat16, 1000),
        (torch.float16, torch.float16, 4096),
    ],
)
def test_an_integer_is_compared_with_a_float_in_the_type_of_that_float(state, bound, start):
    limit, stride = torch.full((4,), start, dtype=bound), max(abs(start) >> 27, 1)

    def step(state, _):
        h, clock = state
        tests = clock > limit, limit <= clock, clock == start + 1.0, clock < float(start), clock > start
        return (h, clock + stride), tests

    first = torch.zeros(1, 4, dtype=state), start + stride * torch.tensor([[-40, -20, 0, 20]])
    with untried(), launches() as calls:
        found = bt.scan(step, first, torch.zeros(30, 1, dtype=state))
    assert calls.called and not torch.equal(found[1][0], found[1][-1])
    torch.testing.assert_close(found, plain_scan(step, first, torch.zeros(30)), rtol=0, atol=0)


def test_integers_in_float64_are_exact_up_to_its_own_bound():
    def step(state, x):
        h, clock = state
        return (h + x * (clock % 7)[:, None], clock + 3600), (
            clock % 86_400,
            clock // -7,
            clock.fmod(clock - 9),
        )

    h, xs = torch.zeros(3, 4, dtype=torch.float64), torch.ones(5, 3, 4, dtype=torch.float64)
    first = h, torch.tensor([1_700_000_000, -(2**52) - 3, 5])
    with launches() as calls:
        torch.testing.assert_close(bt.scan(step, first, xs), plain_scan(step, first, xs), rtol=0, atol=0)
    assert calls.called
    for clock in torch.tensor([2**53 + 1, 0, 0]), torch.tensor([2**31 - 5000, 0, 0], dtype=torch.int32):
        with pytest.warns(UserWarning, match="meets an integer of"):
            found = bt.scan(step, (h, clock), xs)
        torch.testing.assert_close(found, plain_scan(step, (h, clock), xs), rtol=0, atol=0)
