"""Reading what `FlowWatch` recorded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from backthrough import wording
from backthrough.flow.curves import reach
from backthrough.flow.watch import LAGS, Record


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


def input_lags(record: Record) -> range:
    """The first lag of each column of the heat map."""
    return range(0, record["length"], math.ceil(record["length"] / LAGS))


def span(record: Record, steps: float) -> str:
    """Steps in the data's own time, as in "30 h"."""
    return wording.span(steps * record["step"], record["unit"])
