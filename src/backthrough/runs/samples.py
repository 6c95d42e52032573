"""Samples become one CSV file, or a MIDI file each."""

import os
from pathlib import Path

from backthrough.errors import InputError
from backthrough.tables.write import csv_bytes
from backthrough.tasks import Samples


def sample_files(samples: Samples, out: Path, data: object) -> dict[Path, bytes]:
    """Give each file's content, by the ending of `out`. Several MIDI files are numbered, and none replaces `data`."""
    if out.suffix.lower() == ".csv":
        files = {out: csv_bytes(samples.table)}
    elif samples.as_midi is None:
        raise InputError(
            "The run was not trained on MIDI, so give --out a .csv file. If its events are pitches, give the length "
            "of a frame, such as --step 1/4, to write MIDI."
        )
    else:
        music = samples.as_midi()
        names = (
            out.with_stem(f"{out.stem}-{number + 1}") if music[1:] else out for number in range(len(music))
        )
        files = dict(zip(names, music, strict=True))
    if isinstance(data, str | os.PathLike):
        source = Path(data).expanduser().resolve()
        for path in files:
            if path.is_file() and path.resolve().is_relative_to(source):
                raise InputError(f"Writing {path} would replace the data. Give another --out.")
    return files
