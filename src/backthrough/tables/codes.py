"""Some numbers, such as -9999, stand for a missing value."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from backthrough.tables.columns import Floats
from backthrough.tables.notes import by_column
from backthrough.tables.table import Table
from backthrough.wording import counted, quoted

_NINES = [float("9" * whole + tail) for whole in range(2, 10) for tail in ("", ".9", ".99", ".999")]
_CODES = np.array(
    [-nines for nines in _NINES]
    + [nines for nines in _NINES if nines > 100]
    + [-6999, -7777, -7999, -8888, -999.25, -32767, -32768, 32767, 65535]
)
_HUGE = 1e20  # netCDF and GIS fill values start here
_REACH = 1.5  # A new file's values may lie so many times as far from 0 as the training file's.
_AS_WRITTEN = "as-written"  # With this word in --missing, no code is guessed.


ByColumn = dict[str, tuple[float, ...]]


def split_missing(missing: Iterable[str]) -> tuple[list[float], list[str]]:
    """Separate the numbers and the words among the values of --missing."""
    numbers, words = [], []
    for value in missing:
        # '-200,-300' is two values, but '-999,9' is one with a decimal comma.
        listing = "," in value and not re.fullmatch(r"-?\d+,\d+", value)
        for part in value.split(",") if listing else [value]:
            try:
                numbers.append(float(part))
            except ValueError:
                words.append(part.strip())
    return numbers, words


def mask_codes(
    table: Table,
    names: Iterable[str],
    known: Mapping[str, Sequence[float]] | None = None,
    real: Mapping[str, Sequence[float]] | None = None,
) -> ByColumn:
    """Blank the codes of --missing, those `known` for a column and any others found; return them by column.

    None is found among a column's `real` numbers, which come from `real_codes` on the training file.
    """
    given, words = split_missing(table.choices.missing)
    counts: dict[float, dict[str, int]] = {}
    used = {}
    for name in names:
        column = table.frame[name]
        if column.dtype.kind not in "iuf":
            continue
        values = column.to_numpy(np.float64)
        stated = [*given, *(known or {}).get(name, ())]
        if column.dtype == np.float32:
            stated = [float(np.float32(code)) for code in stated]
        distinct, times = np.unique(values[~np.isnan(values)], return_counts=True)
        coded = np.isin(distinct, stated) | np.isinf(distinct)
        if _AS_WRITTEN not in words:
            coded |= (np.abs(distinct) >= _HUGE) & (np.count_nonzero(np.abs(distinct) >= _HUGE / 1e3) <= 4)
            kept = np.array(
                (real or {}).get(name, ()), np.float32 if column.dtype == np.float32 else np.float64
            )
            found = _find_codes(distinct[~coded], times[~coded], column.dtype == np.float32)
            coded[~coded] = found & ~np.isin(distinct[~coded], kept)
        if coded.any():
            table.frame[name] = np.where(np.isin(values, distinct[coded]), np.nan, values)
            used[name] = tuple(code for code in distinct[coded].tolist() if np.isfinite(code))
        for code, count in zip(distinct[coded].tolist(), times[coded].tolist(), strict=True):
            counts.setdefault(code, {})[name] = count
        _point_out_suspect(table, name, distinct[~coded], times[~coded])
    for code, columns in counts.items():
        table.notes.append(f"Took {code:.10g} as missing: {by_column(columns)}.")
    if any(np.isfinite(code) and code not in given for code in counts):
        table.notes.append(f"If such a code is a real value, add --missing {_AS_WRITTEN}.")
    return used


def judge_codes(table: Table, names: Iterable[str], rows: NDArray[np.int64]) -> ByColumn:
    """Find the codes that some `rows` alone show to mean missing. One that they do not may only be too rare there."""
    usual = np.append(_CODES, _CODES.astype(np.float32))
    numeric = (name for name in names if table.frame[name].dtype.kind in "iuf")
    coded = [name for name in numeric if table.frame[name].isin(usual).any()]
    part = replace(table, frame=table.frame[coded].iloc[rows].copy(), notes=[])
    return mask_codes(part, coded)


def real_codes(table: Table, names: Iterable[str], rows: NDArray[np.int64] | slice = slice(None)) -> ByColumn:
    """List the usual codes within reach of each column's values, after `mask_codes`. A short file cannot show them."""
    real = {}
    for name in names:
        if (column := table.frame[name].iloc[rows]).dtype.kind in "iuf" and column.notna().any():
            low, high = _REACH * float(column.min()), _REACH * float(column.max())
            real[name] = tuple(_CODES[(min(low, 0) <= _CODES) & (max(high, 0) >= _CODES)].tolist())
    return real


def _find_codes(distinct: Floats, times: NDArray[np.intp], single: bool) -> NDArray[np.bool_]:
    """A usual code counts only where it stands apart: 999 is a real air pressure, and -99 a real loss."""
    coded = np.isin(distinct, _CODES.astype(np.float32) if single else _CODES)
    others, counts = distinct[~coded], times[~coded]
    for index in np.flatnonzero(coded):
        code, count = distinct[index], times[index]
        if not len(others):
            coded[index] = code <= -999 or code >= 9999
        elif code > 0:
            prices = len(others) > 1 and np.mean(np.floor(others) % 10 == 9) > 0.8
            coded[index] = others[-1] < code / (2.5 if count > 1 else 10) and not prices
        elif others[0] < code:  # Among real values, -9999 shows by how often it comes.
            neighbours = times[np.abs(distinct - code) < 0.01 * -code].sum() - count
            coded[index] = code <= -999 and count > max(2, neighbours)
        elif others[0] < code / 10:
            # The lowest value of an exponential tail lies three times the next ten's spread below them 1% of the time.
            tail = slice(max(11, len(others) // 10))
            apart = others[0] - code > (3 if len(others) > 10 else 1) * np.ptp(others[tail])
            coded[index] = apart or count > 2 * max(1, np.median(counts[:11]))
    return coded


def _point_out_suspect(table: Table, name: str, distinct: Floats, times: NDArray[np.intp]) -> None:
    """A repeated extreme far from all else is probably a code, but only the user can know."""
    if len(distinct) < 20:
        return
    for edge, inner, far in ((0, 1, -1), (-1, -2, 0)):
        apart = abs(distinct[edge] - distinct[inner]) > abs(distinct[inner] - distinct[far])
        if apart and times[edge] > 2:
            value = f"{distinct[edge]:.10g}"
            text = (
                f"Kept {value}, which comes {counted(int(times[edge]), 'time')} in {quoted(name)}, "
                f"far from its other values. If it means missing, add --missing={value}."
            )
            table.notes.append(text)
