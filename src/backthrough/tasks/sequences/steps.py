"""Sequences of any lengths lie end to end in one array, and are scaled as training has taught."""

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
        """A missing value is the last one before it, or else the training mean. Nothing later is read."""
        scaled = np.empty((len(raw.values), self.width), np.float32)
        missing, rows = np.isnan(raw.values), np.arange(len(raw.values))
        for at, (centre, factor) in enumerate(zip(self.centre, self.factor, strict=True)):
            column = (raw.values[:, at] - centre) * factor
            if missing[:, at].any():
                last = np.maximum.accumulate(np.where(missing[:, at], -1, rows))
                column = np.where(last >= rows - raw.position, column[last], 0)
            scaled[:, at] = _rounded(column)
        scaled[:, len(self.centre) : len(self.centre) + self.masked.sum()] = missing[:, self.masked]
        if self.timed:
            ratio = (
                np.ones(len(rows)) if raw.gaps is None else np.nan_to_num(raw.gaps / self.usual_gap, nan=1)
            )
            scaled[:, -1] = _rounded(np.log((1 + ratio) / 2))
        return Steps(scaled, raw.lengths)


def _rounded(values: Floats) -> Floats:
    return np.asarray(np.round(values.clip(-CLIP, CLIP) * GRAIN) / GRAIN)
