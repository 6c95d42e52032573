"""Series, sequences and logs all find their time here. A guess is checked against the order of the rows."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.lookup import fold
from backthrough.tables.table import Table
from backthrough.tables.times.assembly import assemble
from backthrough.tables.times.coordinates import NO_TIME, added
from backthrough.tables.times.durations import DAY, HOUR
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.numeric import could_be_times
from backthrough.tables.times.parts import (
    Rows,
    TimeParts,
    is_clock_of,
    is_time_name,
    name_time,
    names_time_or_counter,
    time_candidates,
)
from backthrough.wording import listed, quoted

_SLIPS = 0.02  # Rows are in order if so few of their moves go the other way.
_BOOKKEEPING = re.compile(
    r"updat|modif|(?<!cr)edit|ingest|loaded|export|import|sync|insert|\bdue|deadline|expir"
)
_NAMES_AN_ORDER = re.compile(r"(event |step )?(seq|sequence|pos|position|seconds)( ?(no|nr|num|number))?")
_NAMES_A_THING = re.compile(r"(\b|(?<=[a-z]))id$|\b(id|no|nr|number|key|code|phone)\b")


def find_time(
    table: Table,
    typed: Sequence[str],
    spare: Collection[str],
    keys: Integers,
    dates: str | None,
    rows: Rows = "grid",
) -> TimeParts:
    """Tell the columns of the time and their parts. `typed` is --time, `spare` are targets and such.

    `keys` numbers each row's series, sequence or case.
    """
    parts = name_time(table, typed, dates) if typed else _guess(table, spare, keys, dates, rows)
    # A sequence needs only the gaps, which stay in the file's own unit unless the name announces dates.
    if rows == "steps" and [*parts.values()] == ["date"]:
        (name,) = parts
        if table.frame[name].dtype.kind in "iuf" and not names_time_or_counter(name):
            return {name: "number"}
    return parts


def _guess(table: Table, spare: Collection[str], keys: Integers, dates: str | None, rows: Rows) -> TimeParts:
    free = [name for name in table.frame.columns if name not in spare and table.frame[name].notna().any()]
    candidates = time_candidates(table, free, keys, dates, rows)
    numeric = [name for name in free if table.frame[name].dtype.kind in "iuf"]
    if not candidates:
        return _among_numbers(table, numeric, keys, rows)
    parts, hints = candidates[0], DateHints.parse(dates)
    if candidates[1:] or (rows == "events" and _is_bookkeeping(parts)):
        parts = _choose(table, candidates, keys, hints, rows)
    if rows != "events" or "date" not in parts.values():
        return parts
    at, others = _read(table, parts, hints), [name for name in numeric if name not in parts]
    _check_time_of_day(table, parts, at, others, keys, hints)
    hours = set(np.unique(at[~np.isnan(at)] % DAY // HOUR))
    if {1, 12} <= hours <= {*range(1, 13)} and _disorder(at, keys):
        raise InputError(
            f"The clock in {listed(map(quoted, parts))} runs from 1 to 12 and goes back, so it may lack AM and PM. "
            f"If the rows are oldest first, give --time none. If the times are right, give {_flags(parts)}."
        )
    # A date that belongs to the whole case orders none of its events.
    constant = not pd.Series(at).groupby(keys).diff().any()
    return (constant and _among_numbers(table, others, keys, rows)) or parts


def _disorder(values: np.ndarray, keys: np.ndarray) -> float:
    """Give the share of the moves within a series that go against the usual direction."""
    moves = pd.Series(values).groupby(keys).diff()
    back, forward = int((moves < 0).sum()), int((moves > 0).sum())
    return min(back, forward) / max(back + forward, 1)


def _read(table: Table, parts: TimeParts, hints: DateHints) -> np.ndarray:
    stamps = assemble(replace(table, notes=[]), parts, hints)
    at = stamps.wall if stamps.offsets is None else added(stamps.wall, -stamps.offsets)
    return np.where(at == NO_TIME, np.nan, at)


def _is_bookkeeping(parts: TimeParts) -> bool:
    """Such a time says when a row was written or falls due, and not when its event happened."""
    return bool(_BOOKKEEPING.search(fold(next(iter(parts)))))


def _choose(
    table: Table, candidates: list[TimeParts], keys: Integers, hints: DateHints, rows: Rows
) -> TimeParts:
    """Take the finest time, unless another contradicts it. Then the rows' order decides, or else the user."""
    times = {}
    for at, parts in enumerate(candidates):
        with suppress(InputError):
            times[at] = _read(table, parts, hints)
    # A column that cannot be read still counts, so that its fault is named if it is the time.
    values = {
        at: pd.DataFrame({"at": times[at]}) if at in times else table.frame[list(parts)]
        for at, parts in enumerate(candidates)
    }
    counts = {
        at: int((each.notna().all(axis=1) & ~each.assign(**{"\0": keys}).duplicated()).sum())
        for at, each in values.items()
    }
    varied = [at for at in counts if counts[at] > keys.max() + 1] or list(counts)
    ranked = sorted(varied, key=lambda at: (_is_bookkeeping(candidates[at]), -counts[at]))
    best = ranked[0]
    if best not in times:
        return candidates[best]
    by_best = np.argsort(times[best], kind="stable")
    rivals = [
        at for at in ranked[1:] if at in times and _disorder(times[at][by_best], keys[by_best]) > _SLIPS
    ]
    if _disorder(times[best], keys) <= _SLIPS or not (
        rivals or (rows == "events" and _is_bookkeeping(candidates[best]))
    ):
        return candidates[best]
    for at in rivals:
        if (
            _disorder(times[at], keys) <= _SLIPS
            and 2 * counts[at] > counts[best]
            and not _is_bookkeeping(candidates[at])
        ):
            return candidates[at]
    flags = [_flags(candidates[at]) for at in (best, *rivals)]
    names = listed(quoted(next(iter(candidates[at]))) for at in (best, *rivals))
    raise InputError(
        f"The time may be in {names}, and the order of the rows does not settle it. "
        f"Give {' or '.join(flags[:3])}; or --time none if the rows are oldest first."
    )


def _among_numbers(table: Table, numeric: list[str], keys: Integers, rows: Rows) -> TimeParts:
    """Unix time and packed digits may have any name, but so may other numbers. The rows must bear them out."""
    doubtful = None
    for name in numeric:
        values = table.frame[name].to_numpy(np.float64)
        dated = could_be_times(values) and not _NAMES_A_THING.search(fold(name))
        named = rows == "events" and is_time_name(name)
        if rows == "events" and _NAMES_AN_ORDER.fullmatch(fold(name)) and _disorder(values, keys) > _SLIPS:
            doubtful = doubtful or name
        if not (dated or named) or not pd.Series(values).groupby(keys).diff().any():
            continue
        gaps = np.diff(np.unique(values[np.isfinite(values)]))
        even = len(gaps) > 3 and np.mean(gaps == np.median(gaps)) >= 0.8
        if even or (rows != "grid" and _disorder(values, keys) <= _SLIPS):
            return {name: "date" if dated else "number"}
        doubtful = doubtful or name
    if doubtful is not None and rows == "events":
        raise InputError(
            f"Column {quoted(doubtful)} looks like the time, but the rows are not in its order. To sort them by "
            f"it, give --time {quoted(doubtful)}. If they are oldest first, give --time none."
        )
    return {}


def _check_time_of_day(
    table: Table, parts: TimeParts, whole: np.ndarray, numeric: list[str], keys: Integers, hints: DateHints
) -> None:
    """Beside a date, a column such as 'timeframe' or 'hours' may order each day's events, or say how long they took."""
    date, *finer = (name for name, part in parts.items() if part != "zone")
    sure = any(
        parts[name] == "hhmmss" or (parts[name] == "clock" and is_clock_of(date, name)) for name in finer
    )
    others = [name for name in numeric if re.search("time|zeit|clock", fold(name))]
    if sure or not (finer or others) or np.nansum((at := _read(table, {date: "date"}, hints)) % DAY):
        return
    if finer and _disorder(at, keys) > _SLIPS:
        return  # The rows are in no order, and so say nothing against it.
    days = pd.DataFrame({"key": keys, "at": at}).groupby(["key", "at"], dropna=False).ngroup().to_numpy()
    for names in [finer] if finer else [[name] for name in others]:
        if _disorder(whole if finer else table.frame[names[0]].to_numpy(np.float64), days) > _SLIPS:
            raise InputError(
                f"Column {quoted(names[0])} may order the events of one day, and the rows are not in its order. If "
                f"it does, give {_flags([date, *names])}. If not, give {_flags([date])} alone."
            )


def _flags(names: Iterable[str]) -> str:
    return " ".join(f"--time {quoted(name)}" for name in names)
