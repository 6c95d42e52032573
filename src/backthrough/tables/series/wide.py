"""A table whose time runs across the columns is turned into one with a row for each time."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import TEXT, as_text, is_text
from backthrough.tables.lookup import match_column, unique_names
from backthrough.tables.table import Table
from backthrough.tables.times.written import looks_like_clock, looks_like_date, parse_month
from backthrough.wording import counted, quoted


def times_in_names(names: Iterable[str]) -> tuple[str, dict[str, str]]:
    """Find the largest family of names that are times. Return what they hold, and each name's time."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        bare = re.sub(r" \[.*\]$", "", name)  # as in '1960 [YR1960]'
        if looks_like_date(bare) or re.fullmatch(r"(19|20)\d{4}(\d\d)?", bare):
            families["date"][name] = bare
        elif looks_like_clock(bare) or parse_month(bare):
            families["month" if parse_month(bare) else "time"][name] = bare
        elif numbered := re.fullmatch(r"(\D*)(\d{1,9})(\D*)", bare):
            families[f"{numbered[1]}0{numbered[3]}"][name] = numbered[2]
    part, times = max(families.items(), key=lambda family: len(family[1]), default=("", {}))
    if "0" in part:
        years = all(1800 <= int(number) < 2200 for number in times.values())
        part = "year" if years else "hour" if re.match(r"(?i)(h|he|hr|hour)[ _]?0", part) else "step"
    return part, times


def refuse_wide(table: Table) -> None:
    """Refuse a table that has dates for names, for a caller that found no time or no target in it."""
    part, times = times_in_names(table.frame.columns)
    if part in ("date", "year") and len(times) >= 5:
        first, *_, last = map(quoted, times)
        raise InputError(
            f"The time of {table.name} seems to run across the columns, from {first} to {last}. Add --wide, "
            "with --id for the rows' names and any name for the values as --target. "
            "If each row is a step, add --time none."
        )


def lengthen(table: Table, target: str) -> None:
    """Give each cell under a time a row of its own, in a column called `target`."""
    frame = table.frame
    part, times = times_in_names(frame.columns)
    if len(times) < 2:
        raise InputError(
            f"--wide needs columns that are named after times, and {table.name} has none: its first is "
            f"{quoted(frame.columns[0])}. If the names are on another line, give that line with --header."
        )
    others = [name for name in frame.columns if name not in times]
    if match_column([*others, part], target):
        raise InputError(
            f"With --wide, --target is a new name for the values, and {quoted(target)} is taken."
        )
    columns = [frame[name] for name in times]
    if any(map(is_text, columns)):
        columns = [
            each if is_text(each) else each.map(as_text, na_action="ignore").astype(TEXT) for each in columns
        ]
    rows, places = np.divmod(np.arange(len(frame) * len(times)), len(times))
    long = frame[others].take(rows).reset_index(drop=True)
    long[unique_names([*others, part], [])[-1]] = pd.array(list(times.values()), dtype=TEXT).take(places)
    long[target] = pd.concat(columns, ignore_index=True).array.take(places * len(frame) + rows)
    table.frame, table.ordinals = long, None
    table.lines = rows + 1 if table.lines is None else table.lines[rows]
    first, *_, last = map(quoted, times)
    table.notes.append(
        f"Took {counted(len(times), 'column')}, {first} to {last}, as the times of {quoted(target)}."
    )
