"""Not every row of a log is an event of its own, and not every order of rows is that of the events."""

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables import Table
from backthrough.tables.columns import is_text
from backthrough.tables.lookup import fold
from backthrough.tables.series.rows import natural
from backthrough.tasks.events.corpus import Columns
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.wording import listed, quoted

# These are the transitions of the XES standard, and their everyday forms.
_UNDER_WAY = {"schedule", "assign", "reassign", "start", "suspend", "resume", "scheduled", "started", "begin"}
_OVER = {
    "complete",
    "ate abort",
    "pi abort",
    "withdraw",
    "autoskip",
    "manualskip",
    "completed",
    "end",
    "finish",
}
_OVER |= {"ended", "finished", "stop"}
_MOST_ACTIVITIES = 1000
_FEWEST_TIES = 30
_FEWEST_PAIRS = 8  # So many different pairs of events are all in order by chance under 1% of the time.


def surplus_rows(table: Table, keys: Indices, columns: Columns) -> Codes:
    """Mark the copies of other rows, and the start of each activity whose end has a row too."""
    frame = table.frame.loc[:, table.frame.dtypes != "object"]
    others = [name for name in frame.columns if name not in (*columns.id, columns.event)]
    copies = _copies(frame, [*columns.id, columns.event], others, list(columns.time))
    table.note_rows(np.flatnonzero(copies), "Dropped {} (--keep-rows keeps them)", "duplicate row")
    for name in others:
        if (begun := _begun(frame[name], frame[columns.event], keys)).any():
            sentence = (
                f"Took each activity at its end, by {quoted(name)}, and dropped {{}} (--keep-rows keeps them)"
            )
            table.note_rows(np.flatnonzero(begun & ~copies), sentence, "earlier row")
            return copies | begun
    return copies


def mend_spellings(table: Table, column: str) -> None:
    """Take a rare 'OPEN' or 'open.' as the usual 'open'. Among many or short names, such a difference may be meant."""
    counts = table.frame[column].value_counts()
    usual: dict[str, str] = {}
    slips = {}
    for name in map(str, counts.index if len(counts) <= _MOST_ACTIVITIES else ()):
        twin = usual.setdefault(fold(name).rstrip("."), name)
        if 10 * counts[name] <= counts[twin] and sum(map(str.isalpha, name)) > 2:
            slips[name] = twin
    if slips:
        table.frame[column] = table.frame[column].replace(slips)
        pairs = listed((f"{quoted(name)} as {quoted(twin)}" for name, twin in slips.items()), 3)
        table.notes.append(f"Took {pairs}; --keep-rows keeps them apart.")


def _copies(frame: pd.DataFrame, roles: list[str], others: list[str], time: list[str]) -> Codes:
    """Two like items on one day are two events. Rows are copies only if an id or a fine time tells the rest apart."""
    copies = np.zeros(len(frame), bool)
    alike = frame.duplicated([*roles, *time], keep=False).to_numpy()
    copies[alike] = frame[alike].duplicated()
    tellers = [time] * bool(time) + [[name] for name in others if frame[name].dtype.kind != "f"]
    if copies.any() and any(frame[names][~copies].duplicated().mean() <= 0.1 for names in tellers):
        return copies
    return np.zeros(len(frame), bool)


def _begun(column: pd.Series, events: pd.Series, keys: Indices) -> Codes:
    none = np.zeros(len(keys), bool)
    if not is_text(column) or column.iloc[:1000].nunique() > 20:
        return none
    codes, written = pd.factorize(column.fillna(""))
    words = [fold(word).rstrip(".") for word in written]
    if np.isin(words, [*_UNDER_WAY, *_OVER, "", "unknown"])[codes].mean() < 0.9:
        return none
    under_way, over = (np.isin(words, list(kind))[codes] for kind in (_UNDER_WAY, _OVER))
    begun = under_way & pd.Series(over).groupby([keys, events.to_numpy()]).transform("any").to_numpy()
    # A status that only says how far each event has got pairs few rows.
    paired = "lifecycle" in fold(str(column.name)) or 2 * begun.sum() > under_way.sum()
    return np.asarray(begun) if paired else none


def refuse_sorted_ties(events: list[str], codes: Indices, tied: Codes, later: Codes) -> None:
    """Refuse a log in which only a sort can have ordered the events of one time.

    `tied` and `later` mark each step that follows one of its case at the same time, or after it.
    """
    pairs, differ = np.column_stack([codes[:-1], codes[1:]]), np.diff(codes) != 0
    ties, others = pairs[tied & differ], pairs[later & differ]
    if len(ties) < _FEWEST_TIES:
        return
    for key in (natural, str, str.casefold):
        rank = np.argsort(sorted(range(len(events)), key=lambda at: key(events[at])))
        rising, usually = (np.mean(np.diff(rank[each]) > 0) if len(each) else 0.5 for each in (ties, others))
        if abs(rising - 0.5) < 0.49 or abs(rising - usually) < 0.1:
            continue
        # Fewer pairs tell as much if they go against the places that those events have over time.
        frames = pd.Series(np.append(0, later)).groupby(np.append(0, ~tied & ~later).cumsum()).cumsum()
        places = frames.groupby(codes).mean().to_numpy()
        against = np.mean(np.diff(places[ties]) < 0) > 0.1
        # Numbered steps that always follow each other are in order by their nature, and words are not.
        worded = all(len(events[at]) > 2 and not any(map(str.isdigit, events[at])) for at in np.unique(ties))
        skipping = np.mean(np.abs(np.diff(rank[ties])) > 1) > 0.2
        needed = _FEWEST_PAIRS // 2 if against or worded else _FEWEST_PAIRS if skipping else np.inf
        if len(np.unique(ties, axis=0)) >= needed:
            first, second = (quoted(events[at]) for at in ties[0])
            raise InputError(
                f"The events of one time, or of none, are sorted by name, as {first} before {second}, so a model "
                "would learn the sort. If they happen together, give --sets. If a column orders them, name it in "
                "--time. If this is their true order, give --keep-rows."
            )
