"""Coding tools export a row for each text and code. Here those become a row for each text."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.text import TextSettings
from backthrough.tables import Table, find_columns
from backthrough.tables.lookup import fold, match_column
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.text.marks import OTHER, read_marks
from backthrough.tasks.text.names import Names, plain, read_names
from backthrough.wording import counted, quoted

_VERDICTS = {"accept", "reject", "ignore"}


@dataclass(frozen=True)
class Answers:
    """A text was asked about these categories, one at a time."""

    accepted: tuple[str, ...]
    rejected: tuple[str, ...]


def row_for_each_text(table: Table, settings: TextSettings) -> Table:
    """Gather the codes of each text in its first row, where one column of --labels names them."""
    frame = table.frame
    labels = find_columns(frame.columns, settings.labels, "--labels")
    if len(labels) != 1 or not (read_marks(frame[labels[0]], settings.counts) == OTHER).any():
        if settings.same_text == "join":
            raise InputError(
                "--same-text join needs --labels, with the one column that names each row's code."
            )
        return table
    column = labels[0]
    # In Label Studio's JSON, one choice is text and several are an object.
    if (several := f"{column}.choices") in frame.columns:
        frame[column] = frame[several].where(frame[several].notna(), frame[column].astype(object))
    ignored = {fold(part) for name in settings.ignore for part in name.split(",")}
    free = (name for name in frame.columns if name != column and fold(name) not in ignored)
    verdicts = next((name for name in free if _holds_verdicts(frame[name])), None)
    (names,), _ = read_names([frame[column]], settings.separator)
    if verdicts is not None and any(isinstance(plain(cell), tuple) for cell in frame[column]):
        # A list holds all of a text's choices, so only an accepted row says anything.
        frame[column] = frame[column].where(_verdicts(table, verdicts) == "accept", "NA")
        table.notes.append(f"Took the rows that {quoted(verdicts)} does not accept as not coded.")
        return table
    texts = _texts(table, settings)
    if verdicts is not None:
        answers = _verdicts(table, verdicts)
        accepted, rejected = (_gather(texts, names, answers == word) for word in ("accept", "reject"))
        cells: list[object] = [
            Answers(yes or (), no or ()) for yes, no in zip(accepted, rejected, strict=True)
        ]
        how = f"Took 'accept' in {quoted(verdicts)} for a yes and 'reject' for a no (--ignore leaves it out)"
    elif settings.same_text == "join" or (settings.same_text is None and _codes_come_in_rows(texts, names)):
        cells = ["NA" if each is None else each for each in _gather(texts, names, np.ones(len(texts), bool))]
        how = "Joined the codes of rows with the same text (--same-text apart keeps them apart)"
    else:
        return table
    table.notes.append(f"{how}: {counted(len(texts), 'row')} hold {counted(len(cells), 'text')}.")
    first = np.unique(texts, return_index=True)[1]
    frame = frame.iloc[first].reset_index(drop=True)
    frame[column] = pd.Series(cells, dtype=object)
    return replace(table, frame=frame, lines=first + 1 if table.lines is None else table.lines[first])


def _holds_verdicts(column: pd.Series) -> bool:
    """Prodigy calls this column 'answer'."""
    if column.dtype == object or not match_column(["answer"], str(column.name)):
        return False
    return bool(column.str.lower().isin(list(_VERDICTS)).sum() > (column != "").sum() / 2)


def _verdicts(table: Table, name: str) -> np.ndarray:
    answers = table.frame[name].map(fold).str.rstrip(".").to_numpy()
    if (others := ~np.isin(answers, [*_VERDICTS, ""])).any():
        raise InputError(f"{table.cell(int(others.argmax()), name)} is not accept, reject or ignore.")
    return np.asarray(answers)


def _texts(table: Table, settings: TextSettings) -> Indices:
    """Number each row's text. The same words from another person, or before another rater, are another text."""
    roles = settings.group, settings.stratum, settings.rater, settings.split_column
    names = [found for role in filter(None, roles) for found in match_column(table.frame.columns, role)]
    keys = [table.frame[name].astype(str) for name in names]
    words = table.frame[table.column(settings.text, "--text")].map(lambda text: " ".join(str(text).split()))
    return np.asarray(words.groupby([words, *keys], sort=False).ngroup(), np.intp)


def _codes_come_in_rows(texts: Indices, names: list[Names]) -> bool:
    """Copies of a text, or several raters, would often agree. Rows for each code never do."""
    if any(len(each or ()) > 1 for each in names):
        return False
    coded = [(text, fold(each[0])) for text, each in zip(texts.tolist(), names, strict=True) if each]
    distinct = set(coded)
    several = np.count_nonzero(np.bincount([text for text, _ in distinct], minlength=1) > 1)
    return bool(several >= max(3, (texts.max() + 1) / 50, 4 * (len(coded) - len(distinct))))


def _gather(texts: Indices, names: list[Names], chosen: np.ndarray) -> list[Names]:
    """Give each text the names in its `chosen` rows, or None if none of those is known."""
    gathered: dict[int, list[str]] = {}
    for row in np.flatnonzero(chosen):
        if (each := names[row]) is not None:
            gathered.setdefault(int(texts[row]), []).extend(each)
    return [tuple(gathered[text]) if text in gathered else None for text in range(texts.max() + 1)]
