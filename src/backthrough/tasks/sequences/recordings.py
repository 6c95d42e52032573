"""Every kind of input is read into recordings, whose columns have no roles yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.sequences import SequencesSettings
from backthrough.tables import Table, find_column
from backthrough.tables.lookup import match_column
from backthrough.tables.numbers import first_word
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.ragged import Ragged
from backthrough.wording import counted, quoted

# docs/sequences.md states the same limits.
MOST_STEPS = 1_000_000  # of one sequence
MOST_VALUES = 50_000_000  # steps times inputs, over all sequences
MOST_INPUTS = 1000


@dataclass(kw_only=True)
class Recordings(Ragged):
    about: Table
    """This table has a row for each sequence, and the notes on reading them all."""
    ids: list[str]
    """These columns of `about` name a sequence."""
    steps: pd.DataFrame
    """This has a row for each step, one sequence after another."""
    lengths: Indices
    channels: int = 0
    """So many of the first columns of `steps` are an array's channels or a sound's bands. A table has none."""
    settings: SequencesSettings
    """What the reader found, such as the time and the sample rate, is filled in."""
    gaps: Floats | None = None
    """Each step comes this long after the one before. A first step has NaN."""
    spans: Indices | None = None
    """Each clip of sound has the number of its file, its first sample and its end."""
    codes: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """These numbers were taken as missing, by column."""
    real: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """These numbers are usual codes, but would be real values of their column."""
    place: Callable[[int], str] | None = None
    """Say where a row of `steps` was written, if it has a line of its own."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.about.frame.columns, *self.steps.columns]))

    def column(self, name: str, flag: str = "") -> pd.Series:
        """Give a column's value at every step, under the data's own spelling of its name."""
        try:
            found = find_column(self.columns, name, flag)
        except InputError as error:
            raise InputError(f"{self.about.name}: {error}") from None
        if found in self.about.frame:
            return self.about.frame[found].take(self.owner).reset_index(drop=True)
        return self.steps[found]

    def numbers(self, name: str, flag: str) -> Floats:
        column = self.column(name, flag)
        if column.dtype.kind not in "iufb" and column.notna().any():
            row = first_word(column)
            raise InputError(
                f"Column {quoted(column.name)} ({flag}) must hold numbers, but has {quoted(column.iloc[row])} at "
                f"{self.where(row, str(column.name))}. If that means a missing value, name it with --missing."
                + " For classes, give --label."
                * (flag == "--target")
            )
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))

    def values(self, inputs: Sequence[str]) -> Floats:
        """Give the inputs (steps, inputs), with NaN where one is missing."""
        check_size(self.lengths, len(inputs), self.name_of)
        return np.stack([self.numbers(name, "an input") for name in inputs], axis=1)

    def where(self, row: int, column: str = "") -> str:
        """Say where the user finds a step's value of `column`."""
        sequence = int(self.owner[row])
        if column in self.about.frame:
            return f"{self.about.name}, {self.about.where(sequence)}"
        if self.place is not None:
            return self.place(row)
        return f"{self.about.name}, {self.about.where(sequence)}, step {row - self.starts[sequence] + 1}"

    @cached_property
    def names(self) -> list[str]:
        return ["/".join(map(str, cells)) for cells in self.about.frame[self.ids].itertuples(index=False)]

    def name_of(self, sequence: int) -> str:
        return f"{quoted(self.names[sequence])} ({self.about.name}, {self.about.where(sequence)})"

    def check_channels(self, trained: int) -> None:
        if self.channels != trained and self.channels and trained:
            raise InputError(
                f"A step of {self.about.name} has {counted(self.channels, 'channel')}, and training has {trained:,}."
            )


class Joined(Recordings):
    """The recordings of `--test` follow the first, with the columns that both have. They must have `needed`."""

    def __init__(self, first: Recordings, test: Recordings, needed: Sequence[str]) -> None:
        self.first, self.test = first, test
        test.check_channels(first.channels)
        names = [name for name in first.columns if name in needed or match_column(test.columns, name)]
        steps = [pd.DataFrame({name: each.column(name) for name in names}) for each in (first, test)]
        lengths = np.concatenate([first.lengths, test.lengths])
        if first.gaps is not None and test.gaps is not None:
            self.gaps = np.concatenate([first.gaps, test.gaps])
        self.about = Table(pd.DataFrame(index=range(len(lengths))), first.about.name)
        self.steps, self.lengths, self.ids = pd.concat(steps, ignore_index=True), lengths, first.ids
        self.names, self.settings = first.names + test.names, first.settings

    def where(self, row: int, column: str = "") -> str:
        before = len(self.first.steps)
        return self.first.where(row, column) if row < before else self.test.where(row - before, column)

    def name_of(self, sequence: int) -> str:
        before = len(self.first.lengths)
        return self.first.name_of(sequence) if sequence < before else self.test.name_of(sequence - before)


def check_size(lengths: Indices, inputs: int, name_of: Callable[[int], str]) -> None:
    if inputs > MOST_INPUTS:
        raise InputError(
            f"A step has {inputs:,} inputs, and the limit is {MOST_INPUTS:,}. Check that steps are rows and "
            "inputs are columns, or choose some with --inputs."
        )
    if lengths.max() > MOST_STEPS:
        raise InputError(
            f"The sequence {name_of(int(lengths.argmax()))} has {lengths.max():,} steps, and the limit is "
            f"{MOST_STEPS:,}. Cut it into pieces, and keep those together with --group."
        )
    if (values := int(lengths.sum()) * inputs) > MOST_VALUES:
        raise InputError(
            f"The sequences hold {values:,} values, and the limit is {MOST_VALUES:,}. Use fewer sequences or inputs."
        )
