"""From a user's table to texts with their codes, groups, strata and parts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import flag
from backthrough.settings.text import TextSettings
from backthrough.tables import ReadOptions, Table, load_table
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import fold
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.splits import Cases, read_split_column
from backthrough.tasks.text.labels import read_codes
from backthrough.wording import counted, quoted

MOST_STRATA = 50

_MISSING = r"(?:nan|n/a|null|#n/a|#nv|#[a-z/0]+[!?])?"  # not NA, which may be initials
_ROLES = ("text", "group", "stratum", "rater", "split_column")


@dataclass(frozen=True)
class Ratings:
    """Every row of a file in which several people coded the same texts."""

    texts: Indices
    raters: list[str]
    codes: Codes


@dataclass(frozen=True, kw_only=True)
class Corpus(Cases):
    noun: ClassVar[str] = "text"

    texts: list[str]
    strata: "pd.Categorical | None"
    ratings: Ratings | None
    notes: list[str]


def read_corpus(data: Any, settings: TextSettings, derived: Collection[str] = ()) -> Corpus:
    """Read the table. Columns named in `derived` were computed from the codes, and so are no categories."""
    given = {role: name for role in _ROLES if (name := getattr(settings, role)) is not None}
    table = read_as_written(data, settings, [*given.values(), *settings.labels])
    columns = {role: table.column(name, flag(role)) for role, name in given.items()}
    cells = {role: plain_cells(table, name, flag(role)) for role, name in columns.items()}
    for role in ("group", "rater", "split_column"):
        if role in columns:
            require_filled(table, columns[role], flag(role))
            cells[role] = cells[role].str.normalize("NFKC")

    computed = [name for name in table.frame.columns if fold(name) in map(fold, derived)]
    categories, codes = read_codes(table, settings, [*columns.values(), *computed])
    parts = None
    if "split_column" in columns:
        parts = read_split_column(table, columns["split_column"], cells.get("group"))
    notes = list(table.notes)

    rows, ratings = np.arange(len(codes)), None
    if "rater" in cells:
        ratings = _ratings(cells, codes)
        rows, codes = _consensus(ratings)
        notes.append(
            f"The rows hold {counted(len(rows), 'text')}. Where raters differ the majority counts, and in a "
            "tie the first row."
        )
    return Corpus(
        texts=cells["text"].iloc[rows].tolist(),
        categories=categories,
        codes=codes,
        groups=pd.factorize(cells["group"].iloc[rows])[0] if "group" in cells else np.arange(len(rows)),
        strata=_strata(cells["stratum"].iloc[rows]) if "stratum" in cells else None,
        parts=None if parts is None else parts[rows],
        ratings=ratings,
        columns=columns,
        notes=notes,
    )


def read_as_written(data: Any, options: ReadOptions, expected: Sequence[str]) -> Table:
    """Every column as text: the codes "1,2" are no decimal, and the person "007" is not 7."""
    table = open_table(data, options, expected)
    table.frame = load_table(table.frame, text=table.frame.columns).frame
    return table


def plain_cells(table: Table, column: str, option: str) -> "pd.Series[str]":
    if table.frame[column].dtype == object:
        raise InputError(f"Column {quoted(column)} ({option}) holds lists, and not text.")
    return table.frame[column]


def require_filled(table: Table, column: str, option: str) -> None:
    if (empty := table.frame[column].str.fullmatch(_MISSING, case=False).to_numpy()).any():
        raise InputError(
            f"Column {quoted(column)} ({option}) is empty in {counted(int(empty.sum()), 'row')}, first at "
            f"{table.where(int(empty.argmax()))}. Fill it in for every row; merged cells count only once."
        )


def _strata(cells: "pd.Series[str]") -> pd.Categorical:
    spelled = cells.groupby(cells.map(fold)).transform("first").replace("", "(blank)")
    names = sorted(spelled.unique(), key=lambda name: name.zfill(20) if name.isdecimal() else name)
    if len(names) > MOST_STRATA:
        raise InputError(
            f"Column {quoted(cells.name)} (--stratum) has {len(names):,} values, and the limit is "
            f"{MOST_STRATA}. If it names persons, give it as --group."
        )
    return pd.Categorical(spelled, names)


def _ratings(cells: dict[str, "pd.Series[str]"], codes: Codes) -> Ratings:
    """Rows are of one text if its words, group and stratum agree. No rater codes a text twice."""
    keys = pd.DataFrame({role: cells[role] for role in ("text", "group", "stratum") if role in cells})
    keys["repeat"] = keys.groupby([*keys.columns, cells["rater"]]).cumcount()
    texts = np.asarray(keys.groupby(list(keys.columns), sort=False).ngroup(), np.intp)
    if texts.max() + 1 == len(texts):
        raise InputError(
            "--rater needs texts that two raters coded, each in a row of their own with the same text, "
            "group and stratum. There are none."
        )
    return Ratings(texts, cells["rater"].tolist(), codes)


def _consensus(ratings: Ratings) -> tuple[Indices, Codes]:
    """Each text's first row, and its codes."""
    _, first = np.unique(ratings.texts, return_index=True)
    share = pd.DataFrame(ratings.codes).groupby(ratings.texts).mean().to_numpy()
    return first, np.where(share == 0.5, ratings.codes[first], share > 0.5)
