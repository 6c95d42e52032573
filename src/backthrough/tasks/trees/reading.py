"""A user's file becomes a forest. Its content says whether it holds brackets, CoNLL-U, JSON or a table."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.trees import BOTH_COLUMNS, TreesSettings
from backthrough.structure import Forest
from backthrough.structure.brackets import Tags, read_brackets
from backthrough.structure.conllu import columns_of, read_conllu
from backthrough.structure.documents import has_below, parse_json, read_documents
from backthrough.structure.notations import WITH_COMMAS, read_cells
from backthrough.tables import ReadOptions, Table, load_table, read_text
from backthrough.tables.codes import mask_codes
from backthrough.tables.read import convert_cells
from backthrough.wording import counted, quoted

_FOR_A_TABLE = "For a table of terms, name its columns with --term and --label."
_AS_INPUTS = {"brackets": ", whose tags are inputs", "Newick": ", without branch lengths or support values"}
_JSON = re.compile(r"(?:\s*+(?:#|//|```).*+)*+\s*+[\[{]")


@dataclass(frozen=True)
class Source:
    forest: Forest
    notes: list[str] = field(default_factory=list)
    terms: list[str] | None = None  # as they were written
    labels: Table | None = None  # This is a table's column of targets alone, as text.
    word_numbers: list[int] | None = None  # In CoNLL-U each node has one. Parents come before their children.
    others: pd.DataFrame | None = None  # These are a table's further columns.

    def numbers(self, options: ReadOptions) -> tuple[list[float], list[str]]:
        """Read each of the forest's classes as a number, or else as NaN. Also say what that took."""
        if self.labels is None:
            return [_number(name) for name in self.forest.classes], []
        (column,) = self.labels.frame.columns
        table = convert_cells(
            replace(self.labels, frame=self.labels.frame.copy(), notes=[], strays={}), options, []
        )
        mask_codes(table, [column])
        found = dict(zip(map(_class_name, self.labels.frame[column]), table.frame[column], strict=True))
        return [_number(found[name]) for name in self.forest.classes], list(map(str, table.notes[1:]))


def read_source(
    data: Any, settings: TreesSettings, options: ReadOptions, *, labelled: bool, arity: int | None = None
) -> Source:
    """Read a file, a DataFrame or a forest. Unless `labelled`, the targets need not be there."""
    if isinstance(data, Forest):
        source = Source(data)
    elif isinstance(data, pd.DataFrame):
        if settings.term is None:
            raise InputError(_FOR_A_TABLE if labelled else "This run takes a file like its own, or a Forest.")
        source = _from_table(data, settings, options, labelled, arity)
    elif isinstance(data, str | os.PathLike):
        source = _from_file(data, settings, options, labelled, arity)
    else:
        raise InputError(
            f"The data must be a file's path, a DataFrame or a Forest, not {type(data).__name__}. "
            "The functions of backthrough.structure, such as from_ast and from_json, make a Forest."
        )
    if not len(source.forest):
        raise InputError(
            f"{Path(data).name if isinstance(data, str | os.PathLike) else 'The data'} is empty."
        )
    return source


def _from_file(
    path: Any, settings: TreesSettings, options: ReadOptions, labelled: bool, arity: int | None
) -> Source:
    term, name, text, notes = settings.term, Path(path).name, "", list[str]()
    if term is None:
        text = read_text(path, options.encoding, notes)
    elif Path(path).expanduser().is_file():  # A pipe can be read only once, and is taken for a table.
        with suppress(InputError):
            text = read_text(path, options.encoding, notes)
    source = None
    if (columns := columns_of(text)) and (term is None or term.lower() in columns):
        source = _from_conllu(text, name, settings, labelled, arity)
    elif _JSON.match(text):
        source = _from_json(text, name, settings, labelled, arity)
    if source is None and term is not None:
        return _from_table(path, settings, options, labelled, arity)
    if source is None:
        source = _from_brackets(text, name, settings, labelled, arity)
    elif settings.tags:
        raise InputError(f"--tags is for brackets, which {name} does not hold.")
    return replace(source, notes=[*notes, *source.notes])


def _from_brackets(
    text: str, name: str, settings: TreesSettings, labelled: bool, arity: int | None
) -> Source:
    bracketed = text.lstrip().startswith("(")
    if WITH_COMMAS.match(text.lstrip().partition("\n")[0]):
        raise InputError(f"{name} holds tuples or Newick, which have no place for a target. {_FOR_A_TABLE}")
    if settings.outcome is not None and text.strip():
        leave_out = f"The brackets in {name} begin with their own targets, so leave out --label and --target."
        raise InputError(
            (leave_out if bracketed else BOTH_COLUMNS) if labelled else f"{name} is not like the run's file."
        )
    try:
        tags: Tags = "symbols below the root" if settings.tags else "targets"
        return Source(read_brackets(text, arity, not settings.keep_case, f"{name}, line", tags))
    except InputError as error:
        if labelled and not bracketed:
            raise InputError(f"{error} {_FOR_A_TABLE}") from None
        raise


def _from_conllu(text: str, name: str, settings: TreesSettings, labelled: bool, arity: int | None) -> Source:
    symbol, lowercase = settings.term or "form", not settings.keep_case
    forest, numbers = read_conllu(text, symbol, settings.outcome, lowercase, arity, f"{name}, line")
    if labelled and not forest.classes:
        raise InputError(
            f"No word or sentence of {name} has a target. Give --label a filled column of CoNLL-U, such as upos "
            "or deprel, or the key of a comment such as '# sentiment = good'."
        )
    note = f"Read {counted(len(forest), 'sentence')} of CoNLL-U from {name}, with the column {symbol} as symbols."
    return Source(forest, [note], word_numbers=numbers)


def _from_json(
    text: str, name: str, settings: TreesSettings, labelled: bool, arity: int | None
) -> Source | None:
    """Return None for what `--term` shows to be a table."""
    term, key = settings.term, settings.outcome
    try:
        values, places = parse_json(text, f"{name}, line")
    except InputError:
        if term is None or re.search(rf'"{re.escape(term)}"\s*:\s*[\[{{]|"children"', text):
            raise
        return None
    if term is None:
        forest, how = read_documents(values, None, key, arity, places.__getitem__), "each as a whole"
    elif any(isinstance(value, dict) and isinstance(value.get(term), dict | list) for value in values):
        for value, place in zip(values, places, strict=True):
            if not isinstance(value, dict) or value.get(term) is None:
                raise InputError(f"{place}: this has no {quoted(term)} (--term).")
        forest = read_documents([value[term] for value in values], None, key, arity, places.__getitem__)
        own = read_documents([{key: value.get(key)} for value in values], None, key, None, places.__getitem__)
        if own.classes:
            names = iter(own.marks.codes.tolist())
            forest = forest.with_targets(
                own.classes[next(names)] if has else None for has in own.marks.counts()
            )
        how = f"under the key {quoted(term)}"
    elif any(has_below(value, term) for value in values):
        forest = read_documents(values, term, key, arity, places.__getitem__)
        how = f"with a node for each object, and {quoted(term)} as its symbol"
    else:
        return None
    if labelled and not forest.classes:
        raise InputError(
            f"Give --label the key that holds the targets in {name}."
            + ("" if key is None else f" No object has a value for {quoted(key)}.")
        )
    return Source(forest, [f"Read {counted(len(forest), 'structure')} of JSON from {name}, {how}."])


def _from_table(
    data: Any, settings: TreesSettings, options: ReadOptions, labelled: bool, arity: int | None
) -> Source:
    term, label = settings.term or "", settings.outcome if labelled else None
    flag = "--label" if settings.target is None else "--target"
    table = load_table(data, options, text=[term] if label is None else [term, label])
    column, notes = table.column(term, "--term"), [str(note) for note in table.notes]
    terms, rows, given = table.frame[column].tolist(), np.arange(len(table.frame)), None
    if label is not None:
        if (label := table.column(label, flag)) == column:
            raise InputError(f"--term and {flag} name the same column.")
        given, labels = replace(table, frame=table.frame[[label]]), list(map(_class_name, table.frame[label]))
        rows = np.flatnonzero([bool(name) for name in labels])
        if not len(rows):
            raise InputError(f"Column {quoted(label)} ({flag}) is empty.")
        if left := len(terms) - len(rows):
            first = table.where(labels.index(""))
            notes.append(f"Left out {counted(left, 'row')} with no label, the first at {first}.")
    terms = [terms[row] for row in rows]

    def where(at: int) -> str:
        return f"{table.name}, {table.where(rows[at])}, column {quoted(column)}"

    forest, notation = read_cells(terms, arity, not settings.keep_case, where)
    if notation != "terms":
        notes.append(f"Read column {quoted(column)} as {notation}{_AS_INPUTS.get(notation, '')}.")
    if given is None:
        return Source(forest, notes, terms)
    targets = [labels[row] for row in rows]
    if notation == "brackets" and targets == [
        forest.vocabulary[at] for at in forest.dag.symbols[forest.dag.roots]
    ]:
        raise InputError(
            f"Each tree in column {quoted(column)} begins with its target, which would be an input. Put the "
            "trees alone in a file, one to a line, and their tags are read as targets."
        )
    return Source(
        forest.with_targets(targets),
        notes,
        terms,
        given,
        others=table.frame.drop(columns=[column, label]).iloc[rows],
    )


def _class_name(value: Any) -> str:
    """A spreadsheet's 3.0 is a CSV file's 3."""
    return "" if pd.isna(value) is True else re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(value).strip())


def _number(value: Any) -> float:
    """Return NaN for what is no number, or is too large to be squared and summed."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and "_" not in str(value) and abs(number := float(value)) < 1e100:
            return number
    return np.nan
