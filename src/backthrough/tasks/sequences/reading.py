"""A long table, a table of files, a .ts file or arrays are read into recordings."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.sequences import SequencesSettings
from backthrough.tables import ReadOptions
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import match_column
from backthrough.tasks.sequences import sound
from backthrough.tasks.sequences.arrays import read_arrays, read_ts
from backthrough.tasks.sequences.listing import Listing, is_sound, lone_file, open_listing
from backthrough.tasks.sequences.recordings import Recordings, check_size
from backthrough.tasks.sequences.tabular import Known, read_long_table, read_tables, words
from backthrough.wording import counted


def read(data: Any, settings: SequencesSettings, known: Known, *, labelled: bool = True) -> Recordings:
    """Read any kind of input. Unless it is `labelled`, it needs no target."""
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path is None and not isinstance(data, pd.DataFrame):
        return read_arrays(data, settings)
    if path is not None and ".ts" in [suffix.lower() for suffix in path.suffixes[-2:]]:
        return read_ts(path, settings, labelled=labelled)
    if settings.files is not None:
        if not labelled and path is not None and path.is_file() and _is_one_recording(path, settings):
            return read_tables(lone_file(path, settings.files), settings, known)
        with open_listing(data, settings, words(settings)) as listing:
            if not listing.names:
                raise InputError(f"{listing.table.name} names no file.")
            sounds = any(map(is_sound, listing.names))
            return _from_sounds(listing, settings) if sounds else read_tables(listing, settings, known)
    if not settings.id:
        raise InputError(
            "Name the column that tells the sequences apart with --id, or a column of files with --files."
            if labelled
            else "This run was made from arrays or a .ts file, and takes the same."
        )
    return read_long_table(data, settings, known)


def _is_one_recording(path: Path, settings: SequencesSettings) -> bool:
    """Tell a table of steps, which `predict` takes alone, from a table of files."""
    if settings.rate is not None or is_sound(path.name):
        return False
    table = open_table(path, ReadOptions(encoding=settings.encoding), [str(settings.files)])
    return not match_column(table.frame.columns, str(settings.files))


def _from_sounds(listing: Listing, settings: SequencesSettings) -> Recordings:
    """Check every file's header first, so that a fault or too much sound is refused at once."""
    rows = range(len(listing.names))
    counts, rates = np.array([sound.header(listing.source(row), listing.describe(row)) for row in rows]).T
    rate = settings.rate or min(int(rates.min()), sound.USUAL_RATE)
    log_mel = sound.LogMel(rate, settings.bands)
    lengths = np.array([log_mel.count(count * rate // own) for count, own in zip(counts, rates, strict=True)])
    check_size(lengths, settings.bands, lambda row: listing.table.cell(row, listing.column))
    frames = [log_mel(sound.samples_of(listing.source(row), listing.describe(row), rate)) for row in rows]

    table = listing.table
    table.notes.append(
        f"Read {counted(len(rows), 'sound')} at {rate:,} Hz, as {settings.bands} log-mel bands every "
        f"{sound.HOP * 1000:g} ms."
    )
    table.note_rows(np.flatnonzero(rates > rate), "Resampled {} of a higher rate", "sound")
    table.note_rows(
        np.flatnonzero(rates < rate), "Resampled {} of a lower rate, without the highest bands", "sound"
    )
    return Recordings(
        about=table,
        ids=[listing.column],
        steps=pd.DataFrame(np.concatenate(frames), columns=log_mel.names),
        lengths=np.array([len(each) for each in frames]),
        channels=settings.bands,
        settings=replace(settings, rate=rate),
    )
