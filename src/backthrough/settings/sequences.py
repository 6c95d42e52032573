"""`compare sequences` takes these settings."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from backthrough.errors import InputError
from backthrough.settings.common import CaseSettings, StreamSettings
from backthrough.settings.options import column, input_file, option

# The last six are known only in order to say that they must be converted first.
SOUND_SUFFIXES = (
    ".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".w64", ".rf64",
    ".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr",
)  # fmt: skip


class Arrays(NamedTuple):
    """Sequences in memory come with the options that were given as arrays, and not as names."""

    sequences: Any
    given: dict[str, Any]

    @classmethod
    def gather(cls, data: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Move such options into the data, where each becomes a column of the option's own name."""
        names = "label", "target", "group", "split_column", "test"
        given = {
            n: options[n] for n in names if not isinstance(options.get(n), str | int | os.PathLike | None)
        }
        named = {name: None if name == "test" else name for name in given}
        return (cls(data, given), options | named) if given else (data, options)


@dataclass(frozen=True, kw_only=True)
class SequencesSettings(StreamSettings, CaseSettings):
    """Compare cells at giving a class or a number to each sequence, or to each of its steps.

    The file is a table with a row for each step (--id), a table that names a sound or CSV file in each
    row (--files), a folder of such files for each class, or a .ts, .tsv or .arff file of the UEA and UCR archives.
    """

    gru_units: ClassVar[int] = 64
    folder_suffixes = (*SOUND_SUFFIXES, ".csv", ".tsv", ".txt", ".dat", ".xlsx", ".parquet")

    id: tuple[str, ...] = column((), "The column, or columns, that tell the sequences of a long table apart.")
    time: tuple[str, ...] = column(
        (), "The column, or columns, that give the time, if they are not found; or none."
    )
    timezone: str | None = option(
        None, "The zone of the file's clock, such as Europe/Berlin.", placeholder="NAME"
    )
    files: str | None = column(None, "The column that names a sound or CSV file for each sequence.")
    clips: tuple[str, ...] = column(
        (), "The columns of each sound's start and end within its file, if they are not found; or none."
    )
    wide: bool = option(False, "Each row is a sequence, with a numbered column for each step.")
    channels: Literal["first", "last"] | None = option(
        None, "For arrays, whether a sequence is (channels, steps) or, as by default, (steps, channels)."
    )
    label: str | None = column(None, "The column of classes.")
    target: str | None = column(None, "The column of numbers to predict.")
    each_step: bool = option(
        False, "Predict at each step, even if the target changes in few sequences or none."
    )
    inputs: tuple[str, ...] | None = column(
        None, "The columns to read; by default all numbers that change within a sequence, except clocks."
    )
    ignore: tuple[str, ...] = column((), "Columns to leave out.")
    folds: int | None = option(None, "Parts for cross-validation; by default 5.", at_least=2)
    split_column: str | None = column(None, "A column of train, validation and test, in place of folds.")
    test: str | None = input_file(None, "A file like the first, to score the models on, in place of folds.")
    rate: int | None = option(
        None,
        "Resample sound to this many Hz; by default the files' lowest rate, or 16,000 if that is lower.",
        at_least=1000,
        at_most=192_000,
    )
    bands: int = option(24, "Log-mel bands in a frame of sound.", at_least=1, at_most=256)
    pooling: Literal["mean", "max", "last"] = option(
        "max", "How the outputs at all steps become one for the whole sequence."
    )
    bidirectional: bool | None = option(
        None, "Read each sequence from both ends; by default unless the target belongs to each step."
    )
    interval: float = option(0.9, "The share of true numbers that an interval should hold.", above=0, below=1)
    epochs: int | None = option(  # type: ignore[assignment]
        None, "The most passes over the training data; by default 10 to 100, by the size of the data."
    )
    patience: int | None = option(  # type: ignore[assignment]
        None, "Stop after this many epochs without a better validation score; by default half of them."
    )
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Sequences in a batch; by default up to 32, by the size of the data."
    )
    init: Literal["default", "orthogonal", "forget-bias", "chrono"] | None = option(  # type: ignore[assignment]
        None,
        "How the recurrent weights start; by default chrono for a target at each step and built-in cells.",
    )
    learning_rate: float = 1e-2
    dropout: float = option(0.3, "Dropout on the recurrent layer's output.")
    noise: float | None = option(
        None,
        "Noise on the inputs in training, in their spreads within a sequence; by default 0.5 for a sequence's class.",
        at_least=0,
    )
    truncate: int | None = option(
        None, "With a target at each step, cut the gradient every this many steps; by default 500."
    )

    def check(self) -> None:
        super().check()
        for pair in (
            ("label", "target"),
            ("folds", "split_column"),
            ("folds", "test"),
            ("split_column", "test"),
        ):
            self.not_both(*pair)
        if self.id and self.files is not None:
            raise InputError("Give --id or --files, not both: each file is one sequence.")
