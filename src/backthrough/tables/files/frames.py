"""DataFrames become tables, as do the typed files that a library turns into one: Parquet and SPSS."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tables.columns import TEXT, as_text
from backthrough.tables.limits import check_bytes, check_shape
from backthrough.tables.lookup import unique_names
from backthrough.tables.table import Table


def read_parquet(content: bytes, name: str) -> Table:
    try:
        file = pq.ParquetFile(io.BytesIO(content))
        facts = file.metadata
        check_shape(facts.num_rows, facts.num_columns, name)
        check_bytes(sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups)), name)
        frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is a cut-off or damaged Parquet file ({error}).") from None
    return from_frame(frame, name, ["Read as Parquet."])


def read_spss(content: bytes, name: str) -> Table:
    try:
        import pyreadstat
    except ImportError:
        raise InputError(f"{name} is an SPSS file. Run: {how_to_install('spss')}") from None
    try:
        frame, _ = pyreadstat.read_sav(io.BytesIO(content))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise InputError(f"{name} is a cut-off or damaged SPSS file ({error}).") from None
    note = "Read as SPSS, with its codes rather than their labels, and its missing values."
    return from_frame(frame, name, [note])


def from_frame(frame: pd.DataFrame, name: str, notes: list[str]) -> Table:
    """Make a table of a DataFrame, leaving it unchanged. An index that says something becomes columns."""
    if frame.empty:
        raise InputError(f"There are no rows of data in {name}.")
    check_shape(*frame.shape, name)
    labels = [" ".join(map(str, label)) if isinstance(label, tuple) else label for label in frame.columns]
    columns = [column.reset_index(drop=True) for _, column in frame.items()]
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        if (index.name is not None or index.dtype.kind not in "iu") and index.name not in labels:
            timed = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)
            labels.insert(0, str(index.name) if index.name is not None else "time" if timed else "index")
            columns.insert(0, pd.Series(index))
    names = unique_names(labels, notes)
    return Table(pd.DataFrame(dict(zip(names, map(_plain, columns), strict=True)), copy=False), name, notes)


def _plain(column: pd.Series) -> pd.Series:
    """Convert to one of the types that the rest knows: NumPy numbers, times, text, or lists as they came."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.Series(pd.PeriodIndex(column).to_timestamp())
    kind = column.dtype.kind
    if kind in "iufb":
        if isinstance(column.dtype, np.dtype):
            return column
        return pd.Series(
            column.to_numpy(np.float64, na_value=np.nan) if column.hasnans else column.to_numpy()
        )
    if kind == "m":
        return pd.Series(pd.TimedeltaIndex(column).total_seconds())
    if kind == "M" and isinstance(column.dtype, np.dtype | pd.DatetimeTZDtype):
        return column
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object)
        if any(isinstance(cell, list | tuple | set | dict | np.ndarray) for cell in column):
            return column
        column = column.map(as_text, na_action="ignore")
    return column.astype(TEXT).fillna("").str.strip()
