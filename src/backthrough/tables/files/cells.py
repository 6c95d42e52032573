"""A text file or a sheet is first only rows of text cells, of any lengths."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backthrough.tables.columns import Integers
from backthrough.tables.limits import check_shape

_BATCH = 300  # rows; many more at once would survive long enough to keep the garbage collector busy


Batch: TypeAlias = tuple[Integers, pa.ListArray]  # rows' line numbers, and their cells


def batched(rows: Iterable[tuple[int, list[str]]]) -> Iterator[Batch]:
    """Gather (line number, cells) pairs into batches."""
    remaining = iter(rows)
    while batch := list(islice(remaining, _BATCH)):
        lines, lists = zip(*batch, strict=True)
        yield np.array(lines), pa.array(lists, pa.list_(pa.string()))


@dataclass
class Cells:
    """Every cell lies trimmed in one Arrow array, as Python strings would take far more room."""

    flat: pa.Array
    starts: Integers  # each row's first cell in `flat`
    widths: Integers
    extents: Integers  # the width without trailing empty cells; 0 for an empty row
    lines: Integers
    separator: str | None = None  # None for a sheet
    comments: list[list[str]] = field(default_factory=list)  # the '#' lines on top, split like rows
    terminated: bool = True  # whether the last line has a line end

    @classmethod
    def gather(cls, batches: Iterable[Batch], name: str) -> "Cells":
        flats = [pa.array([], pa.string())]
        facts = [np.zeros((3, 0), np.int64)]
        for lines, nested in batches:
            flats.append(pc.utf8_trim_whitespace(nested.values))
            offsets = nested.offsets.to_numpy()
            used = np.flatnonzero(pc.binary_length(flats[-1]).to_numpy())
            last_used = np.append(-1, used)[np.searchsorted(used, offsets[1:])]
            extents = np.maximum(last_used + 1 - offsets[:-1], 0)
            check_shape(int(lines[-1]), int(extents.max()), name)
            facts.append(np.stack([np.diff(offsets), extents, lines]))
        widths, extents, numbers = np.concatenate(facts, axis=1)
        return cls(pa.concat_arrays(flats), np.cumsum(widths) - widths, widths, extents, numbers)

    def __len__(self) -> int:
        return len(self.starts)

    def row(self, index: int) -> list[str]:
        return list(self.flat.slice(self.starts[index], self.widths[index]).to_pylist())

    def column(self, index: int, rows: Integers) -> pa.Array:
        """Take one cell of each of `rows`, with '' where a row is too short to have it."""
        positions = pa.array(self.starts[rows] + index, mask=self.widths[rows] <= index)
        return self.flat.take(positions).fill_null("").cast(pa.large_string())
