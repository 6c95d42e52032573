"""From a size for every sequence to a curve, and from a curve to the few numbers that describe it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

NOTICEABLE = 2.0  # decades: a gradient has vanished at 1% of what it was, and exploded at 100 times
LOST = 2 * NOTICEABLE  # decades at the input, where gates that let little in cost a sound layer half of this

_ZERO = -1e300  # stands for −∞, between which quantiles cannot interpolate


@dataclass(frozen=True)
class Decay:
    factor: float  # a step
    half_life: float  # in steps
    verdict: str


def quartiles(sizes: Tensor) -> NDArray[np.float64]:
    """(steps, 3): the median and the quartiles of (steps, B) log10 sizes, in which NaN is padding."""
    ranked = sizes.clamp(min=_ZERO).sort(-1).values  # NaN goes last
    last = (~sizes.isnan()).sum(-1, keepdim=True).clamp(min=1) - 1
    place = last * torch.tensor([0.5, 0.25, 0.75], dtype=sizes.dtype)
    below, above = ranked.gather(-1, place.floor().long()), ranked.gather(-1, place.ceil().long())
    return below.lerp(above, place.frac()).masked_fill(below == _ZERO, -math.inf).numpy()


def decay(steps: ArrayLike, log10: ArrayLike) -> Decay:
    """Describe a `state` curve by its least-squares slope and by where it ends."""
    steps, log10 = np.asarray(steps, float), np.asarray(log10, float)
    if np.isneginf(log10).any():
        return Decay(0.0, 0.0, "vanishes")
    slope = float(np.polyfit(steps, log10, 1)[0] if len(steps) > 1 else log10[0] / steps[0])
    verdict = "vanishes" if log10[-1] < -NOTICEABLE else "explodes" if log10[-1] > NOTICEABLE else "holds"
    return Decay(10**slope, -math.log10(2) / slope if slope < 0 else math.inf, verdict)


def reach(at_state: ArrayLike, at_input: ArrayLike | None = None) -> int | None:
    """Find the last lag at which a `loss` curve is 1% of its peak, or None if no gradient arrives.

    A matrix memory keeps its gradient along every direction that no input writes to. So the reach also ends
    where the `input` curve is lost.
    """
    if not np.isfinite(at_state).any():
        return None
    lag = _last_within(np.asarray(at_state, float), NOTICEABLE)
    lost = None if at_input is None else lost_beyond(at_input)
    return lag if lost is None else min(lag, lost)


def lost_beyond(at_input: ArrayLike) -> int | None:
    """Find the lag beyond which an `input` curve is lost, if that is so for at least the oldest tenth.

    The newest tenth does not set the peak, as those inputs may reach the output without passing the memory.
    """
    log10 = np.asarray(at_input, float)
    if not np.isfinite(log10).any():
        return None
    tenth = len(log10) // 10
    start = tenth if np.isfinite(log10[tenth:]).any() else 0
    lag = start + _last_within(log10[start:], LOST)
    return lag if lag < len(log10) - max(tenth, 1) else None


def _last_within(log10: NDArray[np.float64], decades: float) -> int:
    return int(np.flatnonzero(log10 >= np.nanmax(log10) - decades)[-1])
