"""Reading what `FlowWatch` recorded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from backthrough.flow.curves import reach
from backthrough.flow.watch import LAGS, Record

CLOCK_UNITS = ("s", "min", "h", "d")
SAME = 0.01  # Errors within this share of each other count as the same.


def measured(records: Mapping[str, Record | None]) -> dict[str, Record]:
    """The records that hold measurements."""
    return {cell: record for cell, record in records.items() if record and "failure" not in record}


def takes(record: Record, scheme: str) -> bool:
    """Say whether `--init` with this scheme does for the cell what it promises."""
    return scheme in record["schemes"]


def sizes(column: Sequence[float | None]) -> NDArray[np.float64]:
    """A recorded column of log10 sizes, with its zeros back at −∞."""
    return np.array([-math.inf if value is None else value for value in column])


def reach_of(record: Record) -> int | None:
    """Find how many steps back the gradient reaches."""
    return reach(sizes(record["loss"]["log10"]), sizes(record["input"]))


def used_by(record: Record) -> int | None:
    """Find the fewest last steps from which on the error is that of the whole window."""
    if not record["ablation"]:
        return None
    kept, error = record["ablation"]["kept"], np.array(record["ablation"]["error"])
    worse = np.flatnonzero(error > error[-1] + SAME * abs(error[-1]))
    return int(kept[worse[-1] + 1] if len(worse) else kept[0])


def input_lags(record: Record) -> range:
    """The first lag of each column of the heat map."""
    return range(0, record["length"], math.ceil(record["length"] / LAGS))


def span(record: Record, steps: float) -> str:
    """Steps in the data's own time, as in "30 h"."""
    amount, unit = steps * record["step"], record["unit"]
    return f"{amount:.10g} {unit.removesuffix('s') if amount == 1 and len(unit) > 1 else unit}"


def part_of_window(record: Record, steps: int) -> str:
    """As in "30 of 120 h"."""
    return f"{steps * record['step']:.10g} of {span(record, record['length'])}"


def length_flag(record: Record, steps: int) -> str:
    """The flag that asks for a window of so many steps."""
    value = f"{steps * record['step']:.10g}{record['unit']}" if record["unit"] in CLOCK_UNITS else steps
    return f"`{record['length_flag']} {value}`"
