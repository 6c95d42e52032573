"""From a user's file of brackets, or table of terms, to a forest."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.trees import TreesSettings
from backthrough.structure import Forest
from backthrough.structure.brackets import read_brackets
from backthrough.structure.limits import MOST_PLACES
from backthrough.structure.terms import read_terms
from backthrough.tables import ReadOptions, load_table, read_text
from backthrough.wording import counted, quoted

_FOR_A_TABLE = "For a table of terms, name its columns with --term and --label."


@dataclass(frozen=True)
class Source:
    forest: Forest
    notes: list[str] = field(default_factory=list)
    terms: list[str] | None = None  # as they were written


def read_source(
    data: Any, settings: TreesSettings, options: ReadOptions, *, labelled: bool, arity: int = MOST_PLACES
) -> Source:
    """Unless `labelled`, a table's labels are not looked for."""
    if isinstance(data, Forest):
        source = Source(data)
    elif not isinstance(data, str | os.PathLike | pd.DataFrame):
        raise InputError(
            f"The data must be a file's path, a DataFrame or a Forest, not {type(data).__name__}. "
            "The functions of backthrough.structure make a Forest."
        )
    elif settings.term is not None:
        source = _from_table(data, settings.term, settings.label if labelled else None, options, arity)
    elif isinstance(data, pd.DataFrame):
        raise InputError(_FOR_A_TABLE if labelled else "This run takes a file of brackets, or a Forest.")
    else:
        text, name = read_text(data, options.encoding), Path(data).name
        try:
            source = Source(read_brackets(text, arity, not settings.keep_case, f"{name}, line"))
        except InputError as error:
            if labelled and not text.lstrip().startswith("("):
                raise InputError(f"{error} {_FOR_A_TABLE}") from None
            raise
    if not len(source.forest):
        raise InputError(
            f"{Path(data).name if isinstance(data, str | os.PathLike) else 'The data'} is empty."
        )
    return source


def _from_table(data: Any, term: str, label: str | None, options: ReadOptions, arity: int) -> Source:
    table = load_table(data, options, text=[term] if label is None else [term, label])
    column, notes = table.column(term, "--term"), [str(note) for note in table.notes]
    terms = table.frame[column].tolist()
    rows = np.arange(len(terms))
    if label is not None:
        if table.column(label, "--label") == column:
            raise InputError("--term and --label name the same column.")
        labels = [_class_name(value) for value in table.frame[table.column(label, "--label")]]
        rows = np.flatnonzero([bool(name) for name in labels])
        if not len(rows):
            raise InputError(f"Column {quoted(label)} (--label) is empty.")
        if left := len(terms) - len(rows):
            notes.append(
                f"Left out {counted(left, 'row')} with no label, the first at "
                f"{table.where(labels.index(''))}."
            )
    terms = [terms[row] for row in rows]
    forest = read_terms(
        terms, arity, lambda at: f"{table.name}, {table.where(rows[at])}, column {quoted(column)}"
    )
    return Source(forest if label is None else forest.with_targets(labels[row] for row in rows), notes, terms)


def _class_name(value: Any) -> str:
    """A spreadsheet's 3.0 is a CSV file's 3."""
    return "" if pd.isna(value) is True else re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(value).strip())
