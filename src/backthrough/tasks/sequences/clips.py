"""A table of sound files may give each row a start and an end within its file."""

import re

import numpy as np

from backthrough.errors import InputError
from backthrough.tables import find_columns
from backthrough.tables.lookup import fold, match_column
from backthrough.tasks.sequences.listing import Listing
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import quoted

_START = "start|onset|begin|beg|from|[tx]min"
_END = "end|offset|stop|to|[tx]max"
_LENGTH = "duration|length|dur|len"
_SLACK = 0.05  # An end may lie so many seconds past the file's, as people round it.


def find_clips(listing: Listing, typed: tuple[str, ...], *, guess: bool) -> list[str]:
    """Name the columns of the start and of the end or the length, if there are any. `typed` is --clips."""
    columns = listing.table.frame.columns
    if typed == ("none",) or not (typed or guess):
        return []
    # A new table may name whole files, or have other names for these columns.
    if typed and (guess or any(match_column(columns, name) for name in typed)):
        if len(found := find_columns(columns, typed, "--clips")) != 2:
            raise InputError("--clips names two columns, as in --clips start,end; or it is none.")
        return found
    starts, ends, lengths = (
        [name for name in columns if _is(words, name)] for words in (_START, _END, _LENGTH)
    )
    if not starts:  # Beside an onset, an offset is the end. Without one, it is the start.
        starts = [name for name in ends if _is("offset", name)]
        ends = [name for name in ends if name not in starts]
    return [starts[0], (ends or lengths)[0]] if starts and (ends or lengths) else []


def clip_bounds(
    listing: Listing, columns: list[str], seconds: Floats, rates: Floats, *, named: bool
) -> Floats | None:
    """Give each row's start and end in seconds, or None if the files were cut at those times already."""
    table = listing.table
    advice = (
        "Give seconds, or name the column so that it ends in ms or samples; --clips none takes whole files."
    )
    repeated = len(set(listing.names)) < len(listing.names)
    if words := [name for name in columns if table.frame[name].dtype.kind not in "iuf"]:
        if named or repeated:
            raise InputError(f"{table.cell(0, words[0])} is no time within a file. {advice}")
        return None
    start, end = (table.frame[name].to_numpy(np.float64) / _per_second(name, rates) for name in columns)
    end = start + end if _is(_LENGTH, columns[1]) else end
    fits = (start >= 0) & (start < np.minimum(end, seconds)) & (end <= seconds + _SLACK)
    times = " to ".join(map(quoted, columns))
    if fits.all():
        table.notes.append(f"Cut each sound from {times}; --clips none takes whole files.")
        return np.column_stack([start, np.minimum(end, seconds)])
    if not (named or repeated) and np.mean(np.abs(end - start - seconds) <= _SLACK) > 0.9:
        table.notes.append(f"Took each file whole, as it lasts just as long as from {times}.")
        return None
    row = int(fits.argmin())
    raise InputError(
        f"{listing.describe(row)} lasts {seconds[row]:g} s, and has no clip from {start[row]:g} to {end[row]:g} s "
        f"({times}). {advice}"
    )


def _is(words: str, name: str) -> bool:
    unit = r"[ (\[]*(s|secs?|seconds|ms|samples?)?[)\]]?"
    return bool(re.fullmatch(rf"(t|clip|segment|time)? ?({words}) ?(time)?{unit}", fold(name)))


def _per_second(name: str, rates: Floats) -> Floats | float:
    return 1000 if re.search(r"ms\W*$", fold(name)) else rates if "sample" in fold(name) else 1
