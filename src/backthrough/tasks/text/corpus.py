"""From a user's table to texts with their codes, groups, strata and parts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import flag
from backthrough.settings.text import TextSettings
from backthrough.tables import ReadOptions, Table, load_table
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import fold, match_column, unique_names
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.splits import read_split_column
from backthrough.tasks.text.exports import row_for_each_text
from backthrough.tasks.text.labels import read_codes
from backthrough.tasks.text.raters import Consensus, Ratings, describe_truth
from backthrough.tasks.text.tokens import are_written
from backthrough.wording import counted, quoted

MOST_STRATA = 50

_MISSING = r"(?:nan|n/a|null|#n/a|#nv|#[a-z/0]+[!?])?"  # not NA, which may be initials
_ROLES = ("text", "group", "stratum", "rater", "split_column")


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """A corpus holds the texts that have been coded. A code that is not `known` is false in `codes`."""

    texts: list[str]
    categories: list[str]
    codes: Codes
    known: Codes  # Only these codes are scored. An empty text has none.
    targets: Floats  # The models learn these: 0, 1, a share of the raters, or NaN where nothing is known.
    groups: Indices  # They are numbered from 0. Without `--group`, each text is a group of its own.
    parts: Indices | None  # `--split-column` gives each text's place in `PARTS`.
    columns: dict[str, str]  # The file spells the column in each role, such as "group", in this way.
    others: pd.DataFrame  # These are the group's column and those with no role.
    strata: "pd.Categorical | None"
    ratings: Ratings | None
    places: pd.DataFrame  # This gives each text's line, group and stratum as the file has them, and the text.
    uncoded: pd.DataFrame  # This gives the same for the texts that nobody has coded.
    notes: list[str]

    @property
    def grouped(self) -> bool:
        return "group" in self.columns

    @property
    def absent(self) -> Codes:
        """Mark the texts that are known to lack each category."""
        return self.known & ~self.codes


def read_corpus(data: Any, settings: TextSettings, derived: Collection[str] = ()) -> Corpus:
    """Read the table. Columns named in `derived` were computed from the codes, and so are no categories."""
    given = {role: name for role in _ROLES if (name := getattr(settings, role)) is not None}
    table = read_as_written(data, settings, [*given.values(), *settings.labels])
    table = row_for_each_text(table, settings)
    raters: list[str] = []
    if "," in given.get("rater", "") and not match_column(table.frame.columns, given["rater"]):
        raters = list(dict.fromkeys(name.strip() for name in given.pop("rater").split(",")))
    columns = {role: table.column(name, flag(role)) for role, name in given.items()}
    cells = {role: plain_cells(table, name, flag(role)) for role, name in columns.items()}
    for role in ("group", "rater", "split_column"):
        if role in columns:
            _require_filled(table, columns[role], flag(role))
            cells[role] = cells[role].str.normalize("NFKC")

    computed = [name for name in table.frame.columns if fold(name) in map(fold, derived)]
    labels = read_codes(table, settings, [*columns.values(), *computed], raters)
    parts = None
    if "split_column" in columns:
        parts = read_split_column(table, columns["split_column"])
    notes = list(table.notes)

    # Each row of `labels` is one coding of a text. A text is known by its first row in the table.
    first = _first_rows(cells) if "rater" in cells else np.tile(np.arange(len(table.frame)), len(raters) or 1)
    answered = labels.known.any(1)
    rows, numbers = np.unique(first[answered], return_inverse=True)
    if not len(rows):
        raise InputError("No text has been coded: every code is NA or blank.")
    texts = cells["text"].iloc[rows].tolist()
    ratings, codes, known = None, labels.codes[answered], labels.known[answered]
    truth = Consensus(codes, known, np.where(known, codes, np.nan))
    if raters or "rater" in cells:
        names = np.repeat(raters, len(table.frame)) if raters else cells["rater"].to_numpy()
        ratings = Ratings(numbers, names[answered].tolist(), codes, known)
        if len(rows) == len(numbers):
            raise InputError(
                "--rater needs texts that two raters coded: in columns of their own, or each in a row with the same "
                "text, group and stratum. There are none."
            )
        truth = ratings.truth(settings.truth, texts)
        notes.append(
            f"{counted(len(ratings.names), 'rater')} gave {len(numbers):,} codings of {counted(len(rows), 'text')}. "
            f"{describe_truth(settings.truth)} (--truth)."
        )

    written = are_written(texts)[:, None]
    if not written.any():
        raise InputError(f"Column {quoted(columns['text'])} (--text) is empty in every coded row.")
    if empty := int((~written).sum()):
        notes.append(
            f"Left {counted(empty, 'empty text')} out of training and scores. An empty text gets no code."
        )
    places = _places(table, [columns[role] for role in ("group", "stratum", "text") if role in columns])
    waiting = np.setdiff1d(first, rows)
    if len(waiting):
        notes.append(
            f"Set aside {counted(len(waiting), 'text')} with no known code as not yet coded, first at "
            f"{table.where(int(waiting[0]))}."
        )
    taken = [*(name for role, name in columns.items() if role != "group"), *computed, *raters]
    others = _others(
        table, [*taken, *labels.categories, *settings.labels, *settings.ignore], columns.get("group")
    )
    return Corpus(
        texts=texts,
        categories=labels.categories,
        codes=truth.codes & written,
        known=truth.known & written,
        targets=np.where(written, truth.targets, np.nan),
        groups=pd.factorize(cells["group"].iloc[rows])[0] if "group" in cells else np.arange(len(rows)),
        strata=_strata(cells["stratum"].iloc[rows]) if "stratum" in cells else None,
        parts=None if parts is None else parts[rows],
        ratings=ratings,
        places=places.iloc[rows].reset_index(drop=True),
        uncoded=places.iloc[waiting].reset_index(drop=True),
        columns=columns,
        others=others.iloc[rows],
        notes=notes,
    )


def _others(table: Table, taken: Sequence[str], group: str | None) -> pd.DataFrame:
    roles = {fold(part) for name in taken for part in (name, *name.split(","))}
    free = [
        name for name, cells in table.frame.items() if fold(str(name)) not in roles and cells.dtype != object
    ]
    return table.frame[free if group is None else [group]]


def _places(table: Table, columns: Sequence[str]) -> pd.DataFrame:
    lines = np.arange(1, len(table.frame) + 1) if table.lines is None else np.asarray(table.lines)
    places = table.frame[[*dict.fromkeys(reversed(columns))][::-1]].reset_index(drop=True)
    places.insert(0, unique_names([*places.columns, table.line_word], [])[-1], lines)
    return places


def read_as_written(data: Any, options: ReadOptions, expected: Sequence[str]) -> Table:
    """Every column as text: the codes "1,2" are no decimal, and the person "007" is not 7."""
    table = open_table(data, options, expected)
    table.frame = load_table(table.frame, text=table.frame.columns).frame
    return table


def plain_cells(table: Table, column: str, option: str) -> "pd.Series[str]":
    if table.frame[column].dtype == object:
        raise InputError(f"Column {quoted(column)} ({option}) holds lists, and not text.")
    return table.frame[column]


def are_blank(cells: pd.Series) -> Codes:
    return np.asarray(cells.astype("string").fillna("").str.fullmatch(_MISSING, case=False), bool)


def _require_filled(table: Table, column: str, option: str) -> None:
    if (empty := are_blank(table.frame[column])).any():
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


def _first_rows(cells: dict[str, "pd.Series[str]"]) -> Indices:
    """Find the first row of each row's text. Its words, group and stratum agree, and no rater codes it twice."""
    keys = pd.DataFrame({role: cells[role] for role in ("text", "group", "stratum") if role in cells})
    keys["text"] = [" ".join(text.split()) for text in keys["text"]]
    keys["repeat"] = keys.groupby([*keys.columns, cells["rater"]]).cumcount()
    texts = np.asarray(keys.groupby(list(keys.columns), sort=False).ngroup(), np.intp)
    return np.unique(texts, return_index=True)[1][texts]
