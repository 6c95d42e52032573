"""Every operator that a step may use, against PyTorch's values and gradients."""

from functools import partial

import pytest
import torch
from layer_checks import guarded, launches
from torch import nn
from torch.nn import functional

import backthrough as bt


def pointwise(functions, x):
    """Each function at each x, from one compiled step: (values, slopes), each (len(x), len(functions))."""

    class Table(bt.Cell):
        def forward(self, x, h):
            return torch.cat([f(column) for f, column in zip(functions, x.split(1, 1), strict=True)], 1)

    columns = x[None, :, None].repeat(1, 1, len(functions)).requires_grad_()
    with launches() as calls:
        values = bt.nn.Recurrent(Table, len(functions), len(functions))(columns)[0]
        values.sum().backward()
    assert calls.call_count == (2 if x.dtype is torch.float32 else 0)
    return values[0].detach().double(), columns.grad[0].double()


def test_activations_keep_their_relative_accuracy_near_zero_and_in_the_tails():
    sizes = torch.logspace(-30, 1.93, 20_000)  # up to 85
    x = torch.cat([sizes, -sizes, torch.linspace(-10, 10, 20_001)])
    functions = [torch.sigmoid, torch.tanh, torch.exp, torch.expm1, torch.erf, functional.softplus]
    functions += [lambda x: x.abs().log(), lambda x: x.abs().log1p()]
    found, expected = (pointwise(functions, each)[0] for each in (x, x.double()))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


FUNCTIONS = [
    *(torch.sigmoid, torch.tanh, torch.exp, torch.expm1, torch.log, torch.log1p, torch.erf, torch.neg),
    *(torch.sqrt, torch.rsqrt, torch.reciprocal, torch.abs, torch.square, torch.relu, functional.relu6),
    *(functional.leaky_relu, functional.elu, functional.selu, functional.gelu, functional.silu),
    *(functional.mish, functional.softplus, functional.softsign, functional.logsigmoid),
    *(functional.hardtanh, functional.hardsigmoid, functional.hardswish, functional.tanhshrink),
    partial(functional.gelu, approximate="tanh"),
    partial(functional.softplus, beta=2, threshold=5),
    lambda x: x.clamp(-1, 0.5) + x.clamp_min(0) + x.clamp_max(1),
    lambda x: torch.maximum(x, 1 - x) + 2 * torch.minimum(x, -x),
    lambda x: torch.where(x > 0, x, 2 * x) + (x <= 1) * x - (x < -1).float() + (x >= 3).float(),
    lambda x: torch.lerp(x, x * x, 0.25) + torch.addcmul(x, x, x, value=2) + torch.addcdiv(x, x, x * x + 1),
    lambda x: x**3 + x.detach() * x + torch.add(x, x, alpha=3) + torch.ones_like(x),
    lambda x: x**-2,
    *(
        torch.sin,
        torch.cos,
        torch.tan,
        torch.atan,
        torch.sinh,
        torch.cosh,
        torch.exp2,
        torch.log2,
        torch.log10,
    ),
    *(torch.round, torch.floor, torch.ceil, torch.trunc),
    *(partial(torch.pow, exponent=exponent) for exponent in (1.5, 0.3, -1.5, 9, 10)),
    lambda x: 1.7**x + x.abs() ** (x / 8) + x.sign() * x,
    lambda x: x ** x.detach().round().clamp(0, 3) * (x * 0 + 1),
    lambda x: (
        x * (x == 1) + x * ((x != 2) ^ (x > 0)) + torch.logical_and(x, x < 3) + torch.logaddexp(x, -2 * x)
    ),
]


def test_values_and_slopes_are_pytorchs_also_at_the_kinks():
    x = torch.cat([torch.arange(-14, 15) / 2, torch.linspace(-5.01, 5.02, 60), torch.tensor([-30, 30])])
    found, expected = (pointwise(FUNCTIONS, each) for each in (x, x.double()))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-6, equal_nan=True)


def test_sines_keep_their_accuracy_far_from_zero():
    x = torch.cat([torch.logspace(-30, 9, 20_000), -torch.linspace(0, 100, 20_000)])
    found, expected = (pointwise([torch.sin, torch.cos, torch.atan], each)[0] for each in (x, x.double()))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_what_is_not_a_number_can_be_found_and_replaced():
    functions = [
        torch.nan_to_num,
        lambda x: x.nan_to_num(1, 2, 3),
        lambda x: x.masked_fill(x.isnan(), 5).clamp(max=9),
    ]
    functions += [lambda x: torch.where(x.isfinite(), x, x.isinf().float()), torch.sign]
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.5], requires_grad=True)
    values = torch.stack([f(x) for f in functions], 1)
    slopes = torch.stack([torch.autograd.grad(f(x).sum(), x)[0] for f in functions], 1)
    torch.testing.assert_close(pointwise(functions, x.detach()), (values.detach().double(), slopes.double()))


def test_nan_comes_through_every_function():
    assert pointwise(FUNCTIONS, torch.tensor([torch.nan]))[0].isnan().all()


class Normalised(bt.Cell):
    states = ("h", "c")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.gates = nn.Linear(input_size + hidden_size, 3 * hidden_size)
        self.norm, self.rms = nn.LayerNorm(3 * hidden_size), nn.RMSNorm(hidden_size, eps=1e-5)

    def forward(self, x, h, c):
        f, g, o = self.norm(self.gates(torch.cat([x, h], 1))).chunk(3, 1)
        c = torch.lerp(g.tanh(), c, f.sigmoid())
        return o.sigmoid() * self.rms(c), c


class Raw(bt.Cell):
    """Bare matrices, one of them used twice; work on weights; per-unit and scalar parameters; a buffer."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.w = nn.Parameter(torch.randn(input_size, hidden_size) / 3)
        self.u = nn.Parameter(torch.randn(hidden_size, hidden_size) / 6)
        self.leak, self.gain = nn.Parameter(torch.randn(hidden_size)), nn.Parameter(torch.tensor(0.7))
        self.register_buffer("mask", torch.rand(hidden_size, hidden_size) < 0.5)

    def forward(self, x, h):
        drive = x @ self.w + h @ ((self.u - self.u.T) * self.mask) + torch.tanh(h @ self.u) @ self.u.T
        return h + self.leak.sigmoid() * (torch.tanh(self.gain * drive) - h)


class Pieces(bt.Cell):
    """Uneven slices that move, statistics of a row, one gate for all units, and a change in place."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.read, self.scalar_gate = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, 1)

    def forward(self, x, h):
        left, right = h.split([5, self.hidden_size - 5], -1)
        new = self.read(x) * self.scalar_gate(h).sigmoid()
        new += torch.cat([right, left.tanh()], -1) - h.mean(-1, keepdim=True) + x[:, 2:3]
        return new / (1 + new.var(1, keepdim=True)).sqrt()


class Delay(bt.Cell):
    """States that are one value twice, an older state, and one that nothing reads."""

    states = ("h", "twin", "before", "unread")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.read = nn.Linear(input_size + 3 * hidden_size, hidden_size)

    def forward(self, x, h, twin, before, unread):
        new = self.read(torch.cat([x, h, twin, before], 1)).tanh()
        return new, new, h, (new * x[:, :1]).sigmoid()


class Weightless(bt.Cell):
    def forward(self, x, h):
        return h / 2 + x.sum(1, keepdim=True)


@pytest.mark.parametrize("cell", [Normalised, Raw, Pieces, Delay, Weightless])
def test_users_cells_compile(cell):
    with guarded():
        bt.check_cell(cell)
