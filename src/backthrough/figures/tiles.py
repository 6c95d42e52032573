"""A heat map's grid and its scale of colours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backthrough.figures import palette
from backthrough.figures.kinds import Heatmap


@dataclass(frozen=True)
class Scale:
    title: str
    low: float
    high: float
    shades: Sequence[str]

    @classmethod
    def of(cls, chart: Heatmap, panel: pd.DataFrame) -> "Scale":
        values = (chart.data if chart.shared_scale else panel)[chart.value].astype(float)
        values = values[values.abs() < math.inf]
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        # Numbers are written in ink on the tiles, so those keep to the lighter shades.
        written = chart.digits is not None
        if chart.centre is None:
            shades = palette.SEQUENTIAL[: 3 if written else None]
            return cls(chart.value_title, low, high if high > low else low + 1, shades)
        reach = max(high - chart.centre, chart.centre - low) or 1.0
        shades = palette.DIVERGING[1:-1] if written else palette.DIVERGING
        return cls(chart.value_title, chart.centre - reach, chart.centre + reach, shades)

    def colour(self, value: float) -> str:
        stops = np.linspace(self.low, self.high, len(self.shades))
        channels = zip(*map(palette.rgb, self.shades), strict=True)
        return "#" + bytes(round(float(np.interp(value, stops, channel))) for channel in channels).hex()


def count(chart: Heatmap) -> int:
    """Count the tiles of all panels, blank ones included."""
    columns = chart.data[[*filter(None, [chart.panel]), chart.x]].drop_duplicates()
    return len(columns) * int(chart.data[chart.y].nunique())


def grid(chart: Heatmap, panel: pd.DataFrame) -> pd.DataFrame:
    """A panel's values, with a row for each `y` and a column for each `x`."""
    values = panel.pivot(index=chart.y, columns=chart.x, values=chart.value).astype(float)
    return values.reindex(index=order(chart, panel, chart.y), columns=order(chart, panel, chart.x))


def order(chart: Heatmap, panel: pd.DataFrame, column: str) -> "pd.Series[Any]":
    """The values that a panel has, in one order for all panels."""
    distinct = chart.data[column].drop_duplicates()
    distinct = distinct[distinct.isin(panel[column])]
    return distinct.sort_values() if distinct.dtype.kind in "iufM" else distinct
