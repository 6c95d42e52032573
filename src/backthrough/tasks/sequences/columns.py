"""These functions judge a column by how it runs within the sequences."""

import re

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables import find_columns
from backthrough.tables.codes import split_missing
from backthrough.tables.columns import as_text
from backthrough.tables.lookup import match_column
from backthrough.tasks.sequences.recordings import Recordings
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.splits import PART_NAMES
from backthrough.wording import counted, listed, quoted

# "none" may be a class.
_BLANKS = "", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "NULL", "null", "?"
_FEWEST_RISES = 50  # So many rises with no fall are no chance.


def changes(column: pd.Series, owner: Indices) -> Codes:
    """Mark the steps whose value is not the first of their sequence. Blanks do not count."""
    column = column.map(str, na_action="ignore") if column.dtype == object else column
    return np.asarray(column.notna() & (column != column.groupby(owner).transform("first")), bool)


def as_words(recordings: Recordings, name: str, flag: str) -> pd.Series:
    """Give each step's class, group or part as text, or NaN. A spreadsheet's 3.0 is a CSV file's 3."""
    column = recordings.column(name, flag)
    numbers, words = split_missing(recordings.settings.missing)
    blanks = {*_BLANKS, *words, *map(as_text, numbers)}
    places, written = pd.factorize(
        column.map(as_text, na_action="ignore") if column.dtype == object else column
    )
    tidy = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", as_text(each).strip()) for each in written]
    kept = np.array([*(None if word in blanks else word for word in tidy), None], object)
    return pd.Series(pd.Categorical(kept).take(places), name=column.name)


def one_each(recordings: Recordings, column: pd.Series, flag: str) -> pd.Series:
    """Give each sequence its one value, and refuse a sequence that has two."""
    if (changed := changes(column, recordings.owner)).any():
        raise InputError(
            f"Column {quoted(column.name)} ({flag}) needs one value for each sequence, but "
            f"{first_change(recordings, column, changed)}."
        )
    return column.groupby(recordings.owner).first()


def first_change(recordings: Recordings, column: pd.Series, changed: Codes) -> str:
    row = int(changed.argmax())
    before = column.iloc[recordings.starts[recordings.owner[row]] : row].dropna().iloc[0]
    return (
        f"it changes from {quoted(as_text(before))} to {quoted(as_text(column.iloc[row]))} at "
        f"{recordings.where(row, str(column.name))}"
    )


def choose_inputs(recordings: Recordings, taught: Codes, notes: list[str]) -> tuple[list[str], list[str]]:
    """Name the inputs, and the unused columns that have one value for each sequence that is `taught`."""
    settings, every = recordings.settings, recordings.columns
    roles = [settings.label, settings.target, settings.group, settings.split_column]
    # Several clips may come from one file, which is then like a group.
    roles += recordings.ids[1:] if settings.files and recordings.ids[1:] else [settings.files]
    reserved = {found for name in filter(None, roles) for found in match_column(every, name)}
    named = find_columns(every, settings.inputs or (), "--inputs")
    if clash := [name for name in named if name in reserved]:
        raise InputError(f"Column {quoted(clash[0])} has another role, so it cannot be one of --inputs.")
    ignored = find_columns(every, settings.ignore, "--ignore")
    channels = list(recordings.steps.columns[: recordings.channels])
    aside: dict[str, list[str]] = {}
    free = [name for name in every if name not in {*reserved, *ignored, *named, *settings.time}]
    for name in free:
        reason = "" if name in channels else _reason_against(recordings, name, taught)
        if not (reason or settings.inputs is None or settings.rate):
            reason = "not among --inputs"
        aside.setdefault(reason, []).append(name)
    inputs = [name for name in [*aside.pop("", ()), *named] if name not in ignored]
    for reason, names in aside.items():
        if names := [name for name in names if name not in recordings.ids]:
            notes.append(
                f"Set aside {counted(len(names), 'column')} as {reason}: {listed(map(quoted, names))}."
            )
    if not inputs:
        raise InputError(
            f"No column of {recordings.about.name} is left as an input. By default, inputs are numbers that change "
            "within a sequence. Check --id, or name the inputs with --inputs."
        )
    return inputs, aside.get(_FIXED, [])


_FIXED = "the same at every step of a sequence"


def _reason_against(recordings: Recordings, name: str, taught: Codes) -> str:
    """Say why a column is no input unless it is named. A row's number, for one, tells the class of a sorted file."""
    if name in recordings.about.frame:
        return _FIXED
    rows = taught[recordings.owner]
    column, owner = recordings.steps[name][rows], recordings.owner[rows]
    if not changes(column, owner).any():
        return _FIXED
    if column.dtype.kind not in "iufb":
        return "not numbers"
    moves = column.astype(float).groupby(owner).diff().dropna()
    if len(moves) >= _FEWEST_RISES and ((moves > 0).all() or (moves == -1).all()):
        return "clocks or counters, which move one way at every step"
    return ""


def names_parts(values: pd.Series) -> bool:
    return values.nunique() > 1 and all(
        str(value).casefold() in PART_NAMES for value in values.dropna().unique()
    )
