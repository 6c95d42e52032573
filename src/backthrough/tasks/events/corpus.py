"""Every reader gives a corpus, whether it read JSON, a table or MIDI."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from backthrough.tasks.events.steps import Histories
from backthrough.tasks.shared.arrays import Codes, Floats, Indices

END = "(end)"  # This marks the end of a case.


@dataclass(frozen=True)
class Columns:
    """A run remembers how it read a table, in order to read the next in the same way."""

    id: list[str]
    event: str
    time: dict[str, str]  # Each column has its part of the time, such as "date".
    dates: str | None = None  # This is --dates, with what was guessed filled in.
    timezone: str | None = None
    keep_rows: bool = True  # Runs that did not store this took every row as an event.
    copies_by: list[str] | None = None  # These columns tell events apart, so that like rows are copies.
    lifecycle: str | None = None  # This column says whether a row starts or ends its activity.
    newest_first: bool = False


@dataclass(frozen=True)
class Metre:
    """A run remembers how long a frame of MIDI was, in order to read and write more."""

    step: str
    tempo: float  # quarter notes a minute


@dataclass(frozen=True)
class Learned:
    """The training data taught this much besides weights."""

    events: list[str]
    is_log: bool = False
    columns: Columns | None = None
    metre: Metre | None = None
    gap_scale: tuple[float, float] | None = None
    """The network of a log with times reads log(1 + gap / first) / second."""


@dataclass(frozen=True, kw_only=True)
class Corpus(Histories):
    """A corpus holds sequences under the names that the user gave their events."""

    events: list[str]
    on: Any
    """This sparse matrix has a row for each step and a column for each of `events`."""
    is_log: bool
    """Each step is then one event, and not a set of any size."""
    names: pd.Series
    parts: pd.Series | None = None
    """Each sequence has its entry of `PARTS`, if the data says."""
    times: Floats | None = None
    """Each step has its time, in seconds or in the file's own numbers."""
    is_open: Codes | None = None
    """These cases of a log have not ended yet."""
    others: pd.DataFrame | None = None
    """These unused columns of a table have one value for each sequence, so one of them may be a group."""
    columns: Columns | None = None
    metre: Metre | None = None

    @property
    def noun(self) -> str:
        return "case" if self.is_log else "piece"

    @property
    def step_noun(self) -> str:
        return "step" if self.is_log else "frame"

    @property
    def used(self) -> list[str]:
        """List the events that occur: numbers in their order, then names in theirs."""
        events = {self.events[column] for column in np.unique(self.on.indices)}
        numbers = {event for event in events if event.removeprefix("-").isdecimal()}
        return sorted(numbers, key=lambda event: (float(event), event)) + sorted(events - numbers)

    def take(self, members: Indices) -> Self:
        rows = self.rows_of(members)
        return replace(
            self,
            lengths=self.lengths[members],
            on=self.on[rows],
            names=self.names.iloc[members],
            parts=None if self.parts is None else self.parts.iloc[members],
            times=None if self.times is None else self.times[rows],
            is_open=None if self.is_open is None else self.is_open[members],
            others=None if self.others is None else self.others.iloc[members],
        )

    def before(self, time: float) -> Self:
        """Keep the steps before a time at which every sequence has begun. One that goes on is then open."""
        assert self.times is not None
        kept = self.times < time
        lengths = np.bincount(self.owner[kept], minlength=len(self.lengths))
        on = self.on[np.flatnonzero(kept)]
        return replace(self, lengths=lengths, on=on, times=self.times[kept], is_open=lengths < self.lengths)

    def codes(self, known: Sequence[str]) -> Indices:
        """Give each entry of `on` its event's place in `known`, or else the place after the last."""
        places = {event: place for place, event in enumerate(known)}
        codes = np.array([places.get(event, len(known)) for event in self.events], np.intp)
        return np.asarray(codes[self.on.indices])

    def labels(self, members: Indices) -> pd.DataFrame:
        """Make the columns that tell a user which sequence each row of a result is about."""
        columns = (
            {self.noun: self.names} if self.parts is None else {"part": self.parts, self.noun: self.names}
        )
        return pd.DataFrame({name: column.to_numpy()[members] for name, column in columns.items()})


def flags(rows: Indices, columns: Indices, shape: tuple[int, int]) -> Any:
    """Make a sparse matrix of booleans, in which an event named twice in a step is on just once."""
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
