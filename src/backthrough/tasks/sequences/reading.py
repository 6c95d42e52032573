"""Each kind of input goes to its reader, and becomes recordings."""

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
from backthrough.tasks.sequences.clips import clip_bounds, find_clips
from backthrough.tasks.sequences.listing import (
    Listing,
    is_sound,
    lone_file,
    open_listing,
    packed_sounds,
    roles_from_folders,
)
from backthrough.tasks.sequences.recordings import Recordings, check_size
from backthrough.tasks.sequences.rows import is_ucr_table, read_arff, read_wide
from backthrough.tasks.sequences.tabular import Known, read_long_table, read_tables, words
from backthrough.wording import counted, listed, quoted


def read(data: Any, settings: SequencesSettings, known: Known, *, labelled: bool = True) -> Recordings:
    """Read any kind of input. Unless it is `labelled`, it needs no target."""
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path is None and not isinstance(data, pd.DataFrame):
        return read_arrays(data, settings, labelled=labelled)
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] if path else []
    if path is not None and {".ts", ".arff"} & {*suffixes}:
        return (read_ts if ".ts" in suffixes else read_arff)(path, settings, labelled=labelled)
    if path is not None and not (settings.id or settings.files or settings.wide):
        if path.is_dir() or packed_sounds(path):
            settings = replace(settings, files="file")
        elif is_ucr_table(path, settings):
            settings = replace(settings, wide=True)
    if settings.wide:
        return read_wide(data, settings, known, labelled=labelled)
    if settings.files is not None:
        if not labelled and path is not None and path.is_file() and _is_one_recording(path, settings):
            return read_tables(lone_file(path, settings.files), settings, known)
        with open_listing(data, settings, words(settings)) as listing:
            if not listing.names:
                raise InputError(f"{listing.table.name} names no file.")
            settings = roles_from_folders(listing, settings) if labelled else settings
            clips = find_clips(listing, settings.clips, guess=labelled)
            if any(map(is_sound, listing.names)):
                return _from_sounds(listing, settings, clips)
            if clips and (settings.clips or len(set(listing.names)) < len(listing.names)):
                raise InputError(
                    f"Only sounds are cut at {listed(map(quoted, clips))}. Give each stretch of a table its own "
                    "--id in one long table, or take whole files with --clips none."
                )
            return read_tables(listing, settings, known)
    if not settings.id:
        raise InputError(
            "Name the column that tells the sequences apart with --id, or a column of files with --files. "
            "If each row is a sequence, give --wide."
            if labelled
            else "This run was made from arrays or a .ts file, and takes the same."
        )
    return read_long_table(data, settings, known)


def _is_one_recording(path: Path, settings: SequencesSettings) -> bool:
    """Tell a table of steps, which `predict` takes alone, from a table of files."""
    if settings.rate is not None or is_sound(path.name) or packed_sounds(path):
        return False
    table = open_table(path, ReadOptions(encoding=settings.encoding), [str(settings.files)])
    return not match_column(table.frame.columns, str(settings.files))


def _from_sounds(listing: Listing, settings: SequencesSettings, clips: list[str]) -> Recordings:
    """Check every file's header first, so that a fault or too much sound is refused at once."""
    rows, files = range(len(listing.names)), pd.factorize(np.array(listing.names, object))[0]
    firsts = np.unique(files, return_index=True)[1]
    counts, rates = np.array([sound.header(listing.source(row), listing.describe(row)) for row in firsts])[
        files
    ].T
    rate = settings.rate or min(int(rates.min()), sound.USUAL_RATE)
    log_mel = sound.LogMel(rate, settings.bands)
    cuts = clip_bounds(listing, clips, counts / rates, rates, named=bool(settings.clips)) if clips else None
    whole = np.column_stack([0 * counts, -(-counts * rate // rates)])
    bounds = whole if cuts is None else np.round(cuts * rate).astype(np.int64)
    lengths = np.array([log_mel.count(end - start) for start, end in bounds])
    check_size(lengths, settings.bands, lambda row: listing.table.cell(row, listing.column))
    frames = [np.empty(0)] * len(rows)
    for row in np.argsort(files, kind="stable"):
        if row == firsts[files[row]]:
            samples = sound.samples_of(listing.source(row), listing.describe(row), rate)
        frames[row] = log_mel(samples[slice(*bounds[row])])
    clips = [] if cuts is None else clips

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
        ids=[listing.column, *clips],
        steps=pd.DataFrame(np.concatenate(frames), columns=log_mel.names),
        lengths=np.array([len(each) for each in frames]),
        channels=settings.bands,
        spans=np.column_stack([files, bounds]) if clips else None,
        settings=replace(settings, rate=rate, clips=tuple(clips) or settings.clips),
    )
