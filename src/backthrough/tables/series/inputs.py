"""The training rows decide which columns become inputs, and how they are encoded."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import Integers, mostly
from backthrough.tables.lookup import fold
from backthrough.tables.numbers import first_word
from backthrough.tables.series.placement import Placement
from backthrough.tables.series.recipe import Source
from backthrough.tables.table import Table
from backthrough.tables.times.grid import Grid
from backthrough.tables.times.parts import calendar_part
from backthrough.tables.times.stamps import holds_dates
from backthrough.tables.times.written import looks_like_clock
from backthrough.wording import counted, listed, quoted

MAX_LEVELS = 24
_FLAG_NAME = re.compile(r"\b(cd|flags?|flg|qc|qa|quality|qualifiers?|approval)\b")
_ROLES = "target", "input", "static", "known"
_CONSTANT = "constant in the training part"
_HELD_FROM = 0.01  # the share of steps in long gaps from which an input is held over them


def require_numbers(table: Table, name: str, what: str) -> None:
    column = table.frame[name]
    if column.dtype.kind not in "iufb":
        raise InputError(
            f"{what} must hold numbers, but {table.cell(first_word(column), name)} is not one. "
            "If such words mean that the value is missing, name them with --missing."
        )


def check_static(table: Table, names: Sequence[str], placement: Placement, ids: list[str] | None) -> None:
    """Refuse an attribute that changes within a series, or a number that a series lacks."""
    for name in names:
        column = table.frame[name].iloc[placement.line.rows]
        counts = column.groupby(placement.line.keys).nunique()
        wrong = counts[(counts > 1) | ((counts == 0) & (column.dtype.kind in "iufb"))]
        if len(wrong):
            series = quoted((ids or [""])[wrong.index[0]])
            problem = f"has {wrong.iloc[0]:,} values in series {series}, and an attribute has one"
            advice = "If it changes over time, give it with --inputs." if wrong.iloc[0] else "Fill it in."
            raise InputError(f"Column {quoted(name)} (--static) {problem}. {advice}")


def judge_columns(
    table: Table, wanted: Sequence[Source], named: set[str], placement: Placement, training: np.ndarray
) -> list[Source]:
    """Encode or set aside each input, looking only at the `training` slots. `named` ones are kept."""
    rows = placement.line.rows[training[placement.slots]]
    keys = placement.line.keys[training[placement.slots]]
    limit = placement.grid.fill_limit
    kept: list[Source] = []
    aside: dict[str, list[str]] = {}
    scored = training  # where the first target is observed, so a gap in an input would cost windows
    for source in wanted:
        column, reason = table.frame[source.name].iloc[rows], None
        if column.dtype.kind in "iufb":
            age = placement.ages(placement.put(table.frame[source.name].to_numpy(np.float64)))
            if source.role == "target":
                scored = scored if kept or not (age[training] == 0).any() else training & (age == 0)
            elif source.role != "static":
                stale, unseen = np.mean(age[scored] > limit), np.mean(age[scored] < 0)
                reason = _useless(column, keys, placement.grid, sparse=unseen > 0.2 or stale + unseen > 0.5)
                source = replace(source, held=bool(source.role == "input" and stale > _HELD_FROM))
        elif column.dtype == object or holds_dates(column) or mostly(column, looks_like_clock):
            reason = "lists" if column.dtype == object else "other dates or times"
        else:
            if source.role == "static":  # It may be given once, and a long series must count no more.
                column = column.groupby(keys).first()
            levels, reason = _levels(column, flagged=source.name not in named)
            others = (
                {level_of(cell) for cell in column.fillna("").unique()} - {*levels}
                if len(levels) == 1
                else ()
            )
            source = replace(source, levels=levels, baseline=min(others) if len(others) == 1 else None)
        if source.levels and not source.fixed and column.fillna("").groupby(keys).nunique().max() == 1:
            reason = _CONSTANT
        if reason == _CONSTANT and column.nunique() > 1:
            reason = "constant within each series (--static would use them)"
            if source.name in named:
                source, reason = replace(source, role="static", held=False), None
                table.notes.append(
                    f"{quoted(source.name)} is constant within each series, so it counts as --static."
                )
        elif source.name in named and source.role != "target" and not source.levels and column.nunique() == 1:
            table.notes.append(
                f"{quoted(source.name)} is {_CONSTANT}, so no model can learn anything from it."
            )
        if reason is None or (source.name in named and (column.dtype.kind in "iufb" or source.levels)):
            kept.append(source)
        elif source.name in named:
            flag = "--inputs" if source.role == "input" else f"--{source.role}"
            raise InputError(
                f"Column {quoted(source.name)} ({flag}) cannot be an input. It counts as {reason}."
            )
        else:
            aside.setdefault(reason, []).append(source.name)

    for reason, names in aside.items():
        text = f"Set aside {counted(len(names), 'column')} as {reason}: {listed(map(quoted, names))}."
        table.notes.append(text)
    for source in kept:
        if source.levels:
            text = f"Encoded {quoted(source.name)} as 0 or 1 for {listed(map(quoted, source.levels))}."
            table.notes.append(text)
    return sorted(kept, key=lambda source: _ROLES.index(source.role))


def _useless(column: pd.Series, keys: Integers, grid: Grid, *, sparse: bool) -> str | None:
    values = column.to_numpy(np.float64)
    present = ~np.isnan(values)
    changes = np.diff(values[present])[np.diff(keys[present]) == 0]
    if sparse or not present.any():
        return "mostly empty"
    if not changes.any():
        return _CONSTANT
    usual = np.median(changes)
    if usual and len(changes) >= 10 and np.mean(np.isclose(changes, usual, rtol=1e-6, atol=0)) >= 0.98:
        return "counters"
    part = calendar_part(str(column.name))
    whole = not (values[present] % 1).any()
    return "parts of the time" if grid.dated and whole and part and len(str(column.name)) > 3 else None


def _levels(column: pd.Series, *, flagged: bool) -> tuple[tuple[str, ...], str | None]:
    """Find the values worth a 0/1 column each, or why there are none. A blank counts as a value."""
    counts = column.fillna("").value_counts()
    if flagged and len(counts) > 1 and _FLAG_NAME.search(fold(str(column.name))):
        return (), "quality flags"
    if flagged and len(counts) > 10 * MAX_LEVELS:
        return (), "free text"
    counts = counts.groupby(counts.index.map(level_of)).sum().sort_values(ascending=False, kind="stable")
    if len(counts) < 2:
        return (), _CONSTANT
    common = counts[counts >= (max(2, len(column) / 200) if flagged else 1)].head(MAX_LEVELS)
    if common.sum() < 0.9 * len(column):
        return (), "free text"
    if len(common) < 2:
        return (), "mostly empty" if common.index[0] == "" else "nearly constant"
    levels = sorted(level for level in common.index if level)
    return tuple(levels[-1:] if len(counts) == 2 else levels), None


def level_of(cell: str) -> str:
    return fold(cell).rstrip(".")
