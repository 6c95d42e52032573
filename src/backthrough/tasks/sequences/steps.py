"""Sequences of any lengths lie end to end in one array, and are scaled as training has taught."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.ragged import Ragged

# Scaled inputs are multiples of 1 / GRAIN up to CLIP, so the baselines' sums are exact. No rounding error then
# lets one sequence depend on its neighbours, or sends a case across a threshold.
GRAIN, CLIP = 1024, 32.0
_UNEVEN = 0.01  # The times are uneven if this share of the gaps is a tenth or more off the usual one.


@dataclass(frozen=True)
class Steps(Ragged):
    values: NDArray[Any]  # (steps, width)
    lengths: Indices
    gaps: Floats | None = None  # These are `Recordings.gaps`.

    def take(self, sequences: Indices) -> "Steps":
        rows = self.rows_of(sequences)
        return Steps(
            self.values[rows], self.lengths[sequences], None if self.gaps is None else self.gaps[rows]
        )

    def padded(self, sequences: Indices) -> tuple[Tensor, Tensor]:
        """Give the values (T, B, width) of some sequences, and their lengths."""
        lengths = self.lengths[sequences]
        return stretches(self.values, self.starts[sequences], lengths), torch.from_numpy(lengths)


def stretches(values: NDArray[Any], starts: Indices, lengths: Indices, fill: float = 0.0) -> Tensor:
    """Set stretches of rows side by side, as (T, B, ...), and fill up the shorter ones."""
    time = np.arange(lengths.max())[:, None]
    found = values[np.minimum(starts + time, len(values) - 1)]
    found[time >= lengths] = fill
    return torch.from_numpy(found)


class ColumnLayout(msgspec.Struct, frozen=True, kw_only=True):
    """A layout says what the models read and what they give."""

    inputs: list[str]
    channels: int  # This is `Recordings.channels`.
    codes: dict[str, tuple[float, ...]]  # These numbers mean missing, by column.
    real: dict[str, tuple[float, ...]] = {}  # This is `Recordings.real`.
    target: str
    classes: list[str]  # Training has these. There are none if the target is a number.
    centre: float = 0.0  # With `spread`, this gives a number's standard units.
    spread: float = 1.0


@dataclass(frozen=True)
class Scaling:
    """The models read each input in standard units, then a mask for some, and then perhaps the time step."""

    centre: Floats
    factor: Floats  # It is 0 for an input that never changed in training.
    masked: Codes  # These inputs had missing values in training.
    usual_gap: float  # It is 0 if there were no times.
    timed: bool = False  # The times were uneven.

    @classmethod
    def of(cls, train: Steps) -> Self:
        values = np.ma.masked_invalid(train.values)
        varies = (values.max(0) > values.min(0)).filled(False)
        factor = np.divide(1, values.std(0).filled(1), where=varies, out=np.zeros(len(varies)))
        gaps = np.empty(0) if train.gaps is None else train.gaps[~np.isnan(train.gaps)]
        usual = float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 0.0
        even = cls(values.mean(0).filled(0), factor, np.isnan(train.values).any(0) & varies, usual)
        return replace(even, timed=bool(usual and even.off_the_usual(gaps).mean() >= _UNEVEN))

    def off_the_usual(self, gaps: Floats) -> Codes:
        return np.asarray(np.abs(gaps / self.usual_gap - 1) >= 0.1)

    @property
    def width(self) -> int:
        return len(self.centre) + int(self.masked.sum()) + self.timed

    def names(self, inputs: list[str]) -> list[str]:
        masks = [name for name, masked in zip(inputs, self.masked, strict=True) if masked]
        return [*inputs, *masks, *["time step"] * self.timed]

    def __call__(self, raw: Steps) -> Steps:
        gaps = np.full(len(raw.values), np.nan) if raw.gaps is None else raw.gaps
        values, first, since = map(torch.from_numpy, (raw.values, raw.position[:, None] == 0, gaps[:, None]))
        carry = carried if np.isnan(raw.values).any() else lambda x, held: x
        return Steps(self.scaled(values, first, since, carry).numpy(), raw.lengths)

    def scaled(
        self, values: Tensor, first: Tensor, gaps: Tensor, carry: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """A missing value is the last one before it, or else the training mean. Nothing later is read.

        Each tensor has a row for each step, and `first` flags those that begin a sequence.
        """
        centre, factor = (torch.tensor(each, dtype=values.dtype) for each in (self.centre, self.factor))
        missing = values.isnan()
        parts = [carry(torch.where(missing, 0, _rounded((values - centre) * factor)), missing & ~first)]
        if self.masked.any():
            parts.append(missing.float()[:, torch.tensor(np.flatnonzero(self.masked))])
        if self.timed:
            ratio = torch.where(~first & ~gaps.isnan(), gaps / self.usual_gap, 1)
            parts.append(_rounded(((ratio + 1) / 2).log()))
        return torch.cat(parts, 1)

    def made_up(self, lengths: Indices) -> Steps:
        """Make random sequences like those of training, to check an export. No model reads a first step's gap."""
        rng, spread = np.random.default_rng(0), 1 / np.where(self.factor > 0, self.factor, 1)
        values = self.centre + spread * rng.normal(size=(lengths.sum(), len(spread)))
        values[rng.random(values.shape) < 0.1] = np.nan
        return Steps(values, lengths, self.usual_gap * rng.exponential(size=len(values)))


def carried(x: Tensor, held: Tensor) -> Tensor:
    """Fill the zeros that are `held` from above. The nth value that is not goes to slot n, where they read it."""
    slots = (~held).cumsum(0) - 1
    return (x * 0).scatter_add(0, slots, x).gather(0, slots)


def _rounded(values: Tensor) -> Tensor:
    return (values * GRAIN).round().float().clamp_min(-CLIP * GRAIN).clamp_max(CLIP * GRAIN) / GRAIN
