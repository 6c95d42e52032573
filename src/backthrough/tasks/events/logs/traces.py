"""Cases are arrays of codes: the known events, then any other, then the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks.events.corpus import Corpus
from backthrough.tasks.events.steps import Inputs, Steps
from backthrough.tasks.shared.arrays import Floats, Indices, Logits

OTHER, MARKER = -2, -1  # These count from the end of the codes. The marker also stands before a case.

_INPUT_WIDTH = 128  # An event becomes an embedding of about this size.


@dataclass(frozen=True)
class Traces(Steps):
    """A case has a row for each event and, unless it is open, for its end. The blank row holds the marker too."""

    codes: Indices
    gaps: Floats
    """This is the time since the case's last event, or NaN."""

    @classmethod
    def of(cls, corpus: Corpus, events: Sequence[str]) -> Self:
        ends = np.ones_like(corpus.lengths) if corpus.is_open is None else ~corpus.is_open
        lengths, width = corpus.lengths + ends, len(events) + 2
        codes, gaps = np.full(lengths.sum() + 1, width + MARKER), np.full(lengths.sum() + 1, np.nan)
        rows = np.arange(corpus.size) + (ends.cumsum() - ends)[corpus.owner]
        codes[rows], gaps[rows] = corpus.codes(events), gaps_of(corpus)
        return cls(lengths, width, int(np.count_nonzero(codes == width + OTHER)), codes, gaps)

    @cached_property
    def counts(self) -> Indices:
        return np.bincount(self.codes[:-1], minlength=self.width)

    @cached_property
    def log_rates(self) -> Logits:
        """A new event is taken to be as common as those that came just once, together (Good and Turing)."""
        counts = self.counts.astype(np.float64)
        counts[OTHER] = np.count_nonzero(counts == 1) + 0.5
        counts[MARKER] = max(counts[MARKER], 0.5)  # Every case may be open.
        return np.asarray(np.log(counts / counts.sum()), np.float32)

    @property
    def input_width(self) -> int:
        return _INPUT_WIDTH

    def inputs(self, rows: Tensor) -> Inputs:
        return self.targets(rows), torch.from_numpy(self.gaps[rows.numpy()]).float()

    def targets(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.codes[rows.numpy()])


def gaps_of(corpus: Corpus) -> Floats:
    if corpus.times is None:
        return np.full(corpus.size, np.nan)
    return np.where(corpus.position > 0, np.diff(corpus.times, prepend=np.nan), np.nan)


def gap_scale(train: Corpus) -> tuple[float, float] | None:
    """Choose a short gap as the unit, and the size of log(1 + gap / unit). Without gaps there is no scale."""
    gaps = gaps_of(train)
    if not len(gaps := gaps[gaps > 0]):
        return None
    unit = float(np.quantile(gaps, 0.05))
    return unit, float(np.sqrt(np.mean(np.log1p(gaps / unit) ** 2)))
