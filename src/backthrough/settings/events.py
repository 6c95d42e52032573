"""`compare events` and `sample` take these settings."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

from backthrough.errors import InputError
from backthrough.settings.common import CaseSettings, StreamSettings
from backthrough.settings.options import column, option
from backthrough.settings.reading import ReadOptions


def note_value(text: str) -> Fraction:
    """Read the length of a frame of music, as a share of a whole note."""
    parts = re.fullmatch(r"([1-9])/([1-9][0-9]?)", text.strip())
    if not parts:
        raise InputError(f"--step must be a note value such as 1/8 or 1/12, not {text!r}.")
    return Fraction(int(parts[1]), int(parts[2]))


@dataclass(frozen=True, kw_only=True)
class EventsSettings(StreamSettings, CaseSettings):
    """Predict the next event of a log, or the next frame of a piano roll.

    The data is a table with a row for each event, which needs --id and --event, or a log in XES. Or it is a
    folder or zip of MIDI files.
    Or it is JSON: a list of cases, each a list of events (whole numbers or names), or a list of
    pieces, each a list of frames, each a list of events. To fix the split, give three such lists under
    "train", "valid" and "test".
    """

    unused = ("missing",)
    gru_units: ClassVar[int] = 96
    folder_suffixes = (".mid", ".midi", ".rmi")

    id: tuple[str, ...] = column((), "The column, or columns, that tell the cases of a table apart.")
    event: str | None = column(None, "The column that names each row's event.")
    time: tuple[str, ...] = column(
        (), "The column, or columns, that give the time, if they are not found; or none for the rows' order."
    )
    timezone: str | None = option(
        None, "The zone of the file's clock, such as Europe/Berlin.", placeholder="NAME"
    )
    keep_rows: bool = option(
        False,
        "Take every row as written: duplicates, activities' starts, odd spellings, and ties that look sorted.",
    )
    sets: bool = option(False, "Take a case's rows of one time as one frame, such as a basket.")
    top: int | None = option(
        None,
        "For a log, how many guesses top-k accuracy allows; by default 3, or 20 from 100 events on.",
        at_least=2,
        at_most=1000,
    )
    embedding: int | None = option(
        None, "For a log, the numbers for each event; by default 64.", at_least=1, at_most=4096
    )
    step: str | None = option(
        None, "For MIDI, the length of a frame as a note value; by default 1/16.", placeholder="NOTE"
    )
    transpose: int = option(
        0,
        "For music, move training pieces up or down by as many as this many semitones.",
        at_least=0,
        at_most=12,
    )
    joint: bool = option(
        False, "Let a frame's events depend on each other. The score is then a joint NLL, which is lower."
    )

    epochs: int | None = option(  # type: ignore[assignment]
        None,
        "The most passes over the training data; by default 30, or 10 for a log, or 120 with --transpose.",
    )
    patience: int | None = option(  # type: ignore[assignment]
        None,
        "Stop after this many epochs without a better validation score; by default 15, or 60 with --transpose.",
    )
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Pieces or cases in a batch; by default 8 pieces, or 8 to 256 cases by the size of the log."
    )
    learning_rate: float = 1e-2
    dropout: float = option(0.2, "Dropout on the recurrent layer's input and output.")
    truncate: int | None = option(
        128, "Carry the state along long pieces or cases, and cut the gradient every this many steps."
    )

    def check(self) -> None:
        super().check()
        if self.step is not None:
            note_value(self.step)


@dataclass(frozen=True, kw_only=True)
class SampleOptions(ReadOptions):
    """These options say what a run's model is to make up, and where that goes."""

    unused = ("missing",)

    out: str | None = option(None, "The .csv or .mid file to write.", placeholder="FILE")
    steps: int = option(
        256, "Frames to draw; or the most events, as a case may end sooner.", at_least=1, at_most=100_000
    )
    count: int = option(1, "Samples to draw from each beginning.", at_least=1, at_most=100_000)
    seed: int = option(0, "The seed of the draws.", at_least=0, at_most=2**32 - 1)
    temperature: float = option(
        1.0, "Under 1 favours what is likely, and 0 always takes the likeliest.", at_least=0, at_most=100
    )
    model: str | None = option(None, "Any model of the run; by default the best.", placeholder="NAME")
    step: str | None = option(
        None, "Write MIDI with frames of this note value, for a run on pitches from JSON.", placeholder="NOTE"
    )

    def check(self) -> None:
        super().check()
        if self.out is not None and not self.out.lower().endswith((".csv", ".mid", ".midi")):
            raise InputError(f"--out names a .csv or .mid file, unlike {self.out!r}.")
        if self.step is not None:
            note_value(self.step)
