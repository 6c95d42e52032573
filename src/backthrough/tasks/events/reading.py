"""A user's data goes to the reader that suits it."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.events import EventsSettings
from backthrough.tables import ReadOptions
from backthrough.tables.files.unpacking import TABLE_SUFFIXES, read_blocks
from backthrough.tables.files.xes import is_xes
from backthrough.tasks.events.corpus import Corpus, Learned
from backthrough.tasks.events.lists import read_lists
from backthrough.tasks.events.midi import USUAL, read_midi
from backthrough.tasks.events.midi_files import is_midi
from backthrough.tasks.events.table import read_like, read_log


def read_training(data: Any, settings: EventsSettings, notes: list[str]) -> Corpus:
    if settings.id or settings.event or settings.time or settings.sets or _is_xes(data):
        return read_log(data, settings, notes)
    if is_midi(data):
        return read_midi(Path(data), settings.step or USUAL.step, notes)
    return _lists(data, settings, None, notes, "Name the columns of a table with --id and --event.")


def read_new(data: Any, options: ReadOptions, run: Learned, notes: list[str]) -> Corpus:
    """Read data as the training data was read. Lists in memory suit every run."""
    if run.columns is not None and isinstance(data, str | os.PathLike | pd.DataFrame):
        return read_like(data, options, run.columns, run.events, not run.is_log, notes)
    if is_midi(data):
        if run.metre is None:
            raise InputError(f"The run was not trained on MIDI, so it cannot read {data}. Give JSON.")
        return read_midi(Path(data), run.metre.step, notes)
    return _lists(
        data, options, run.is_log, notes, "The run was not trained on a table, so it cannot read one."
    )


def _is_xes(data: Any) -> bool:
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    return (
        path is not None
        and path.is_file()
        and (".xes" in path.name.lower() or is_xes(next(read_blocks(path), b"")))
    )


def _lists(
    data: Any, options: ReadOptions, is_log: bool | None, notes: list[str], for_a_table: str
) -> Corpus:
    if isinstance(data, pd.DataFrame):
        raise InputError(for_a_table)
    try:
        return read_lists(data, options.encoding, is_log, notes)
    except InputError:
        path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        if path and path.is_file() and TABLE_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
            raise InputError(for_a_table) from None
        raise
