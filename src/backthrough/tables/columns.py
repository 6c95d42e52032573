"""These small tools work on one column of a table."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

# Text is held by Arrow, with NaN for a missing cell. Only pandas 3 calls that type "str".
try:
    TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
except TypeError:
    TEXT = pd.StringDtype("pyarrow_numpy")  # type: ignore[call-overload]  # its name in pandas 2.2


def is_text(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.StringDtype)


def as_text(value: object) -> str:
    """Write a typed cell as a text file would hold it. Spreadsheets keep 7 as 7.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value)


def as_arrow(column: pd.Series) -> pa.Array:
    """Return a column as one Arrow array of text."""
    return pa.chunked_array(pa.array(column.astype(TEXT))).combine_chunks()


def from_arrow(cells: pa.Array) -> pd.Series:
    """Make a text column of an Arrow array."""
    return pd.Series(pd.array(cells, dtype=TEXT))


def as_mask(flags: pa.Array) -> NDArray[np.bool_]:
    """Copy Arrow's booleans to NumPy, with false for a missing one."""
    return np.array(flags.fill_null(False).to_numpy(zero_copy_only=False), dtype=bool)


def matches(column: pd.Series, pattern: str) -> NDArray[np.bool_]:
    """Mark the cells that match as a whole. In pandas 2, `str.fullmatch` lets 'a|b' match 'ax'."""
    return as_mask(pc.match_substring_regex(as_arrow(column), f"^(?:{pattern})$"))


def map_non_ascii(column: pd.Series, change: Callable[[str], str]) -> pd.Series:
    """Change the cells that are not plain ASCII. They are usually few, so Python is quick enough."""
    cells = as_arrow(column)
    unusual = pc.invert(pc.string_is_ascii(cells)).fill_null(False)
    changed = pa.array(map(change, cells.filter(unusual).to_pylist()), cells.type)
    return from_arrow(pc.replace_with_mask(cells, unusual, changed)) if len(changed) else column


def mostly(column: pd.Series, test: Callable[[str], object]) -> bool:
    """Tell whether most cells in a sample of a text column pass."""
    if not is_text(column):
        return False
    present = column.dropna()
    sample = present.iloc[:: max(1, len(present) // 50)].tolist()
    return 3 * sum(bool(test(cell)) for cell in sample) >= 2 * len(sample) > 0
