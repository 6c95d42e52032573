"""Every comparison has these settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from backthrough.errors import InputError
from backthrough.settings.options import Options, column, declarations, flag, option
from backthrough.settings.reading import ReadOptions

MOST_UNITS = 4096
MOST_SEEDS = 1000

_PRETRAINED = "For series, the name or folder of the run's pretrained forecaster, once on each machine."


def cell_name(spec: str) -> str:
    """Name a cell as tables and files do: `file.py:Leaky` is `Leaky`."""
    return spec.rpartition(":")[2]


@dataclass(frozen=True, kw_only=True)
class Settings(ReadOptions):
    """Settings hold everything besides the data that decides a run's numbers."""

    gru_units: ClassVar[int] = 32
    """By default every cell gets as many weights as the `gru` model with this many units."""
    folder_suffixes: ClassVar[tuple[str, ...]] = ()
    """Data that is given as a folder is the files with these endings, in it and below it."""

    cells: tuple[str, ...] = option(
        ("rnn", "lstm", "gru"),
        "Cells to compare, by name or as file.py:Class.",
        placeholder="NAME",
        commas=True,
    )
    seeds: int = option(3, "Fits of each cell on each split.", at_least=1, at_most=MOST_SEEDS)
    seed: int = option(0, "The first seed.", at_least=0, at_most=2**32 - 1)
    tune: int | None = option(
        None,
        "Try this many settings for each cell, and compare the winners. An option that you give stays fixed.",
        at_least=2,
        at_most=500,
    )
    refit: bool = option(True, "After judging, fit the chosen model and the best cell again on all the data.")
    epochs: int = option(10, "The most passes over the training data.", at_least=1)
    patience: int = option(5, "Stop after this many epochs without a better validation score.", at_least=1)
    hidden: int | None = option(
        None,
        "Give every cell this many units, and not an equal number of weights.",
        at_least=1,
        at_most=MOST_UNITS,
    )
    weights: int | None = option(
        None, "The number of weights that every cell gets, embeddings aside.", at_least=1
    )
    batch_size: int = option(64, "Cases in a batch.", at_least=1)
    learning_rate: float = option(5e-3, "The peak of the learning-rate schedule.", above=0)
    weight_decay: float = option(0.01, "Weight decay.", at_least=0)
    clip: float = option(1.0, "Scale the gradient down to this norm; 0 turns clipping off.", at_least=0)
    dropout: float = option(0.0, "Dropout outside the recurrence.", at_least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "cells", tuple(spec if ":" in spec else spec.lower() for spec in self.cells))

    @property
    def own_cells(self) -> list[str]:
        """Name the cells that the user wrote."""
        return [cell_name(spec) for spec in self.cells if ":" in spec]

    @property
    def input_files(self) -> list[str]:
        """List the options that may name a further input file, whose content then counts as data."""
        return [name for name, declared in declarations(type(self)).items() if declared.details.get("file")]

    def check(self) -> None:
        super().check()
        self.not_both("hidden", "weights")
        if not self.cells:
            raise InputError("--cells must name at least one cell.")
        names = [cell_name(spec).casefold() for spec in self.cells]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"--cells names {name!r} twice.")


@dataclass(frozen=True, kw_only=True)
class CaseSettings(Settings):
    """A task whose cases are divided whole has these settings too."""

    group: str | None = column(
        None,
        "The column of the person, or whatever else makes cases alike, if it is not found. A group is never "
        "split. Give none if the model is for groups that it knows.",
    )
    keep_copies: bool = option(
        False, "Let copies of a case lie on both sides of a split, as new data will repeat it too."
    )


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(Settings):
    """A task whose layer runs over time has these settings too."""

    layers: int = option(1, "Stacked recurrent layers.", at_least=1, at_most=32)
    init: Literal["default", "orthogonal", "forget-bias", "chrono"] = option(
        "default", "How the recurrent weights start."
    )
    recurrent_dropout: float = option(0.0, "Dropout inside the recurrence.", at_least=0, below=1)


@dataclass(frozen=True, kw_only=True)
class StreamSettings(SequenceSettings):
    """A task with a target at every step of a long sequence may cut the gradient."""

    truncate: int | None = option(
        None, "Carry the state along long sequences, and cut the gradient every this many steps.", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class Execution(Options):
    """These options say where and how a comparison runs. A run may be resumed with other values."""

    out: str | None = option(
        None, "The run folder; by default one under runs/, named after the data.", placeholder="DIR"
    )
    overwrite: bool = option(False, "Replace the run that the folder holds.")
    jobs: int | None = option(
        None,
        "Fits to run at once, each in its own process; by default several, if they are small and the cores many.",
        at_least=1,
        at_most=1024,
    )
    cluster: str | None = option(
        None, "Send the fits to the Dask scheduler at this address.", placeholder="ADDRESS"
    )
    threads: int | None = option(
        None, "Threads for each fit; by default the jobs share out the cores.", at_least=1, at_most=1024
    )
    device: str = option("cpu", "The PyTorch device to train on.", placeholder="NAME")
    quiet: bool = option(False, "Show no progress.")

    def check(self) -> None:
        for name in ("out", "cluster"):
            if getattr(self, name) == "":
                raise InputError(f"{flag(name)} cannot be empty.")
        if self.cluster is not None and (self.jobs or 1) > 1:
            raise InputError("Give --jobs or --cluster, not both.")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ReadOptions):
    """These options choose the model of a run that predicts, and say how the new file is read."""

    unused = ("missing",)

    model: str | None = option(None, "Any model of the run; by default the best.", placeholder="NAME")
    seed: int | None = option(None, "Which of its seeds; by default the best on validation data.")
    replay: bool = option(
        False, "For series and events, predict from every step of the file and not only from the last."
    )
    nodes: bool = option(False, "For trees, predict at every node and not only at the roots.")
    refit: bool = option(True, "Use the model as it was refitted on all the data, if it was.")
    text: str | None = column(None, "For texts, their column, if it has another name than in training.")
    threshold: str | None = option(
        None, "For texts, f1, prevalence or a probability; by default the run's own rule.", placeholder="RULE"
    )
    encoder: str | None = option(
        None, "For texts, the name or folder of the run's encoder, once on each machine.", placeholder="MODEL"
    )
    pretrained: str | None = option(None, _PRETRAINED, placeholder="MODEL")
    top: int | None = option(
        None, "For a log, how many events to name; by default the run's --top.", at_least=1, at_most=1000
    )

    task_specific: ClassVar[tuple[str, ...]] = ("text", "threshold", "encoder", "pretrained", "nodes", "top")
    """A task refuses those of these that its preparation does not list in `predict_options`."""


@dataclass(frozen=True, kw_only=True)
class UpdateOptions(ReadOptions):
    """These options say where an update goes, and how the newer file is read."""

    unused = ("missing",)

    out: str | None = option(None, "The new run folder; by default one beside the run.", placeholder="DIR")
    overwrite: bool = option(False, "Replace the run that the new folder holds.")
    pretrained: str | None = option(None, _PRETRAINED, placeholder="MODEL")
    threads: int | None = option(None, "Threads to fit with.", at_least=1, at_most=1024)
