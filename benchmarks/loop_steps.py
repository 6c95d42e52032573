"""Five loops that researchers write. Each step takes its array library, so PyTorch and JAX run the same code."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Loop(NamedTuple):
    step: Callable  # (library, parameters, state, x) -> (state, y)
    parameters: tuple
    state: tuple
    xs: tuple
    learns_xs: bool = True


def by_einsum(xp, matrix, vector):
    return xp.einsum("...ij,...j->...i", matrix, vector)


def by_summing(xp, matrix, vector):
    return (matrix * vector[..., None, :]).sum(-1)


def selective(batch=16, steps=256, channels=128, order=16, times=by_einsum):
    """Mamba's scan: h = exp(dt ⊗ A)·h + (dt·u) ⊗ b, and y = h c."""

    def step(xp, parameters, state, x):
        (a,), (h,), (dt, u, b, c) = parameters, state, x
        h = xp.exp(dt[:, :, None] * a) * h + (dt * u)[:, :, None] * b[:, None, :]
        return (h,), times(xp, h, c)

    dt, u = 0.1 * torch.rand(steps, batch, channels), torch.randn(steps, batch, channels)
    xs = dt, u, torch.randn(steps, batch, order), torch.randn(steps, batch, order)
    return Loop(step, (-1 - 3 * torch.rand(channels, order),), (torch.zeros(batch, channels, order),), xs)


def delta(batch=16, steps=256, heads=4, width=32, times=by_einsum):
    """The delta rule: S += β (v − S k) ⊗ k, and y = S q."""

    def step(xp, parameters, state, x):
        (s,), (q, k, v, beta) = state, x
        s = s + (beta[..., None] * (v - times(xp, s, k)))[..., None] * k[..., None, :]
        return (s,), times(xp, s, q)

    q, k, v = (torch.randn(steps, batch, heads, width) for _ in range(3))
    xs = q, torch.nn.functional.normalize(k, dim=-1), v, torch.rand(steps, batch, heads)
    return Loop(step, (), (torch.zeros(batch, heads, width, width),), xs)


def bucket(batch=100, steps=730, members=16):
    """Snow, soil and groundwater stores of a catchment, in an ensemble with parameters of its own."""

    def step(xp, parameters, state, x):
        (melt_rate, capacity, shape, drain), (snow, soil, ground), (rain, heat, demand) = parameters, state, x
        snow = snow + xp.where(heat < 0, rain, 0.0)
        melt = xp.minimum(xp.clip(melt_rate * heat, 0.0, None), snow)
        water = xp.where(heat < 0, 0.0, rain) + melt
        wetness = xp.clip(soil / capacity, 1e-4, 1.0)
        recharge = water * wetness**shape
        soil = soil + water - recharge
        soil = soil - xp.minimum(demand * wetness, soil)
        flow = drain * (ground + recharge)
        return (snow - melt, soil, ground + recharge - flow), flow

    def between(low, high):
        return torch.empty(batch, members).uniform_(low, high)

    season = torch.sin(torch.arange(steps) * (2 * torch.pi / 365))[:, None, None]
    heat = 5 + 12 * season + 3 * torch.randn(steps, batch, 1)
    xs = 10 * torch.rand(steps, batch, 1) ** 3, heat, (0.15 * heat).clamp(min=0)
    parameters = between(1, 5), between(100, 400), between(1, 4), between(0.02, 0.3)
    return Loop(step, parameters, (between(0, 5), between(20, 90), between(0, 9)), xs, learns_xs=False)


def gated(batch=32, steps=1000, width=128):
    """h = (1 − z)·h + z·n, with both given."""

    def step(xp, parameters, state, x):
        (h,), (z, n) = state, x
        h = (1 - z) * h + z * n
        return (h,), h

    xs = torch.rand(steps, batch, width), torch.randn(steps, batch, width)
    return Loop(step, (), (torch.zeros(batch, width),), xs)


def biquad(batch=8, steps=8000):
    """A second-order filter in transposed direct form II, with five coefficients for each sequence."""

    def step(xp, parameters, state, x):
        (b0, b1, b2, a1, a2), (first, second), (sample,) = parameters, state, x
        y = b0 * sample + first
        return (b1 * sample - a1 * y + second, b2 * sample - a2 * y), y

    parameters = *torch.randn(3, batch), torch.rand(batch) - 0.5, 0.4 * torch.rand(batch)
    return Loop(step, parameters, (torch.zeros(batch), torch.zeros(batch)), (torch.randn(steps, batch),))


LOOPS = {make.__name__: make for make in (selective, delta, bucket, gated, biquad)}
