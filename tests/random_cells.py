"""Draw cells from all that the docs say compiles, and from some that does not."""

import random
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import backthrough as bt

INPUTS, HIDDEN, STATE_SIZES = 3, 6, (6, 5, 2)
ACTIVATIONS = "relu relu6 leaky_relu elu selu silu mish hardtanh hardsigmoid hardswish"


def operations():
    """Each operation takes the cell and two (B, H) values, and keeps away from its poles."""
    unary = [getattr(functional, name) for name in f"{ACTIVATIONS} gelu softplus softsign logsigmoid".split()]
    unary += [torch.sigmoid, torch.tanh, torch.erf, torch.abs, torch.neg, torch.detach]
    in_place = [partial(getattr(functional, name), inplace=True) for name in ACTIVATIONS.split()]
    in_place += [torch.sigmoid_, torch.tanh_, torch.neg_, lambda a: a.clamp_(-0.4, 0.6), lambda a: a.gt_(0.1)]
    positive = [torch.sqrt, torch.rsqrt, torch.log, torch.log1p, torch.reciprocal, lambda a: a**-3]
    return [
        *(lambda c, a, b, f=f: f(a) + b / 2 for f in unary),
        *(lambda c, a, b, f=f: f(a - b / 3) for f in in_place),
        *(lambda c, a, b, f=f: f(1 + a * a) for f in positive),
        lambda c, a, b: a.tanh().exp() - b.tanh().expm1() + a.tanh() ** 5,
        lambda c, a, b: a * b / (2 + b.tanh()),
        lambda c, a, b: torch.lerp(a, b, c.unit.sigmoid()),
        lambda c, a, b: torch.addcmul(a, a, b, value=0.5) + torch.addcdiv(b, a, 1 + b * b),
        lambda c, a, b: (a + 1).mul_(b).add_(a, alpha=0.5).sub_(c.unit).div_(3),
        lambda c, a, b: torch.maximum(a, b + 0.1) - torch.minimum(a, c.unit) + b.clamp(min=-0.3),
        lambda c, a, b: torch.where(a > c.threshold, a, b),
        lambda c, a, b: b * ((a > 0.1) + (b >= 0.2)),
        lambda c, a, b: b + (a < 0.1) * (b <= 0.2),
        lambda c, a, b: b + (a > 0.1).add_(b > 0.2) + (a > 0.3).float().add_(b > 0.4),
        lambda c, a, b: a.masked_fill(~(a > 0.1) & (b < 0.2) | c.mask, 0.5),
        lambda c, a, b: a * (c.mask + (b > 0.1)) + b * c.mask,
        lambda c, a, b: a * torch.cat([(a > 0.1)[:, :2], (b > 0.1)[:, 2:]], 1),
        lambda c, a, b: a * (c.unit.clone().gt_(0) + c.threshold.clone().gt_(0)),
        lambda c, a, b: c.linear(a) + b @ c.matrix,
        lambda c, a, b: functional.linear(a, (c.matrix - c.matrix.T) * c.mask, c.unit) * c.scalar,
        lambda c, a, b: torch.cat([a.chunk(2, 1)[1], b.split([3, 1, 2], -1)[0]], 1),
        lambda c, a, b: a * b.mean(1, keepdim=True) + b.sum(-1, keepdim=True) / 4 - a.var(1, keepdim=True),
        lambda c, a, b: c.layer_norm(a + c.unit),
        lambda c, a, b: c.rms_norm(a + c.unit),
    ]


def not_modelled():
    return [
        lambda c, a, b: a + (a * b).detach_(),
        lambda c, a, b: a * (a + b).logcumsumexp(1).tanh(),
        lambda c, a, b: a.cumsum(1) - b.mean(0),
        lambda c, a, b: (a * 1).index_fill_(1, torch.tensor([1]), 0.5),
        lambda c, a, b: a * b.signbit(),
    ]


def random_cell(seed):
    """Successive seeds deal the operations out in turn, so that a dozen cells use them all."""
    draw, known = random.Random(seed), operations()
    random.Random(seed // 12).shuffle(known)
    chosen = known[seed % 12 :: 12] + draw.sample(known, 2)
    if falls_back := seed % 17 >= 12:
        chosen.append(not_modelled()[seed % 17 - 12])
    sizes = STATE_SIZES[: draw.randint(1, 3)]
    others = [draw.randrange(1 + len(sizes) + k) for k in range(len(chosen))]
    if falls_back:  # Work on the input alone would be done before the loop, so it must read a state.
        others[-1] = max(others[-1], 1)
    sources = [draw.randrange(1 + len(sizes) + len(chosen)) for _ in sizes]

    class Drawn(bt.Cell):
        states, state_sizes = ("h", "c", "d")[: len(sizes)], sizes

        def __init__(self, input_size, hidden_size):
            super().__init__(input_size, hidden_size)
            self.reads = nn.ModuleList(nn.Linear(width, HIDDEN) for width in (INPUTS, *sizes))
            self.linear, self.layer_norm = nn.Linear(HIDDEN, HIDDEN), nn.LayerNorm(HIDDEN)
            self.rms_norm = nn.RMSNorm(HIDDEN, eps=1e-5)
            self.unit, self.threshold = (nn.Parameter(torch.randn(HIDDEN) / 2) for _ in range(2))
            self.matrix = nn.Parameter(torch.randn(HIDDEN, HIDDEN) / 3)
            self.scalar = nn.Parameter(torch.tensor(0.7))
            self.register_buffer("mask", torch.rand(HIDDEN) < 0.4)

        def forward(self, *arguments):
            values = [read(argument) for read, argument in zip(self.reads, arguments, strict=True)]
            for operation, other in zip(chosen, others, strict=True):
                values.append(operation(self, values[-1] + values[0] / 2, values[other]))
            ends = [values[-1] + values[0], *(values[source] for source in sources[1:])]
            return [end.tanh()[:, :size] for end, size in zip(ends, sizes, strict=True)]

    return Drawn, falls_back
