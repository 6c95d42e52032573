"""The marks of each kind of chart, as Plotly's traces."""

import html
import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from backthrough.figures import palette, tiles
from backthrough.figures.kinds import Bars, Heatmap, Intervals, Lines, Points

Spec = dict[str, Any]  # a piece of a Plotly figure

_FEW_POINTS = 16  # a line with no more than this shows them
_DOT = 8  # pixels
_CAPS: Spec = {"width": _DOT, "thickness": 1.5}  # They reach past a dot, which would hide a short interval.
_BEADS: Spec = {
    "mode": "lines+markers",
    "line": {"color": palette.INK, "width": 0.5},
    "marker": {"size": 4.5, "color": "white", "line": {"color": palette.INK, "width": 1}},
    "zorder": 1,
}


def text(value: object) -> str:
    """Plotly reads tags in labels, and `%{...}` in hover templates."""
    return html.escape(str(value), quote=False).replace("%{", "%&#123;")


def values(column: "pd.Series[Any]") -> list[Any]:
    """A column as JSON, with None for what is missing."""
    if column.dtype.kind == "M":
        return [None if pd.isna(time) else f"{time:%Y-%m-%d %H:%M:%S}" for time in column]
    if column.dtype.kind in "iuf":
        return [float(f"{number:.9g}") if math.isfinite(number) else None for number in column.astype(float)]
    return [text(label) for label in column]


def groups(data: pd.DataFrame, column: str | None) -> Iterator[tuple[str, pd.DataFrame]]:
    """In the order of first appearance. No column makes one group with no name."""
    if column is None:
        yield "", data
    else:
        for name, rows in data.groupby(column, sort=False, observed=True):
            yield str(name), rows


def lines(
    chart: Lines, data: pd.DataFrame, colours: Mapping[str, str], dashes: Mapping[str, str]
) -> list[Spec]:
    bands: list[Spec] = []
    curves: list[Spec] = []
    rings: list[Spec] = []
    for name, series in groups(data, chart.by):
        for style, rows in groups(series, chart.dash):
            if chart.low and chart.high:
                bands.append(
                    _series(name, style) | _band(rows, chart.x, chart.low, chart.high, colours[name])
                )
            curve = {
                "type": "scatter",
                "mode": "lines+markers" if len(rows) <= _FEW_POINTS else "lines",
                "x": values(rows[chart.x]),
                "y": values(rows[chart.y]),
                "line": {
                    "color": colours[name],
                    "width": 1.8,
                    "dash": dashes[style],
                },
                "marker": {"size": 5},
                **_hover("%{y:.4~g}", rows, chart.low, chart.high, named=bool(name or style)),
            }
            curves.append(_series(name, style) | curve | (_BEADS if name == palette.OBSERVED else {}))
            if chart.ringed and len(marked := rows[rows[chart.ringed].astype(bool)]):
                rings.append(_series(name, style) | _rings(marked, chart, colours[name]))
    # Baselines go underneath.
    return bands + sorted(curves, key=lambda curve: curve["line"]["color"] not in palette.BASELINES) + rings


def points(chart: Points, data: pd.DataFrame, colours: Mapping[str, str]) -> list[Spec]:
    return [
        _series(name)
        | {
            "type": "scatter",
            "mode": "markers",
            "x": values(rows[chart.x]),
            "y": values(rows[chart.y]),
            "error_y": _whiskers(rows, chart.y, chart.low, chart.high, palette.faded(colours[name], 0.45)),
            "marker": {"color": colours[name], "size": 7},
            "text": values(rows[chart.label]) if chart.label else name and text(name),
            **_hover("%{text}<br>%{x}, %{y:.4~g}", rows, chart.low, chart.high, named=False),
        }
        for name, rows in groups(data, chart.by)
    ]


def bars(chart: Bars, data: pd.DataFrame, colours: Mapping[str, str]) -> list[Spec]:
    return [
        _series(name)
        | {
            "type": "bar",
            "x": values(rows[chart.x]),
            "y": values(rows[chart.y]),
            "marker": {"color": colours[name]},
            "hovertemplate": "%{x}: %{y:.4~g}" + ("" if name else "<extra></extra>"),
        }
        for name, rows in groups(data, chart.by)
    ]


def intervals(chart: Intervals, data: pd.DataFrame, colours: Mapping[str, str]) -> list[Spec]:
    """Rows are at 0, 1, 2 and so on. Dots that share a row are set a little apart."""
    row, _ = pd.factorize(data[chart.y])
    within = data.groupby(row)
    crowd = within[chart.x].transform("size")
    placed = data.assign(_row=row + 0.6 * (within.cumcount() - (crowd - 1) / 2) / crowd)
    traces = []
    for name, rows in groups(placed, chart.by or chart.y):
        filled = rows[chart.filled] if chart.filled else [True] * len(rows)
        dots = {
            "type": "scatter",
            "mode": "markers",
            "x": values(rows[chart.x]),
            "y": values(rows["_row"]),
            "error_x": _whiskers(rows, chart.x, chart.low, chart.high, colours[name]) | _CAPS,
            "marker": {
                "size": _DOT,
                "color": [colours[name] if solid else "white" for solid in filled],
                "line": {"color": colours[name], "width": 1.5},
            },
            "text": values(rows[chart.y]),
            **_hover("%{text}<br>%{x:.4~g}", rows, chart.low, chart.high, named=False),
            "cliponaxis": False,
        }
        traces.append(_series(name) | dots)
    return traces


def heatmap(chart: Heatmap, data: pd.DataFrame) -> list[Spec]:
    scale, grid = tiles.Scale.of(chart, data), tiles.grid(chart, data)
    trace = {
        "type": "heatmap",
        "x": values(grid.columns.to_series()),
        "y": values(grid.index.to_series()),
        "z": [values(row) for _, row in grid.iterrows()],
        "zmin": scale.low,
        "zmax": scale.high,
        "colorscale": [[at / (len(scale.shades) - 1), shade] for at, shade in enumerate(scale.shades)],
        "colorbar": {
            "title": {"text": text(chart.value_title), "side": "right", "font": {"size": 12}},
            "thickness": 10,
            "outlinewidth": 0,
            "ypad": 0,
        },
        "showscale": not chart.shared_scale,  # a shared scale is shown once, above the panels
        "xgap": 0 if grid.columns.dtype.kind in "iufM" else 2,
        "ygap": 0 if grid.index.dtype.kind in "iufM" else 2,
        "hoverongaps": False,
        "hovertemplate": "%{y}, %{x}: %{z:.3~g}<extra></extra>",
    }
    return [trace]


def _series(name: str, style: str = "") -> Spec:
    """`meta` lists the keys of the legend that switch this trace on and off."""
    label = text(", ".join(filter(None, [name, style])))
    return {"name": label, "legendgroup": label, "meta": [name, style]}


def _hover(template: str, rows: pd.DataFrame, low: str | None, high: str | None, *, named: bool) -> Spec:
    """Follow a value in its tooltip with the limits of its band or whisker, where it has any."""
    name = "" if named else "<extra></extra>"
    if not (low and high) or rows[low].isna().all():
        return {"hovertemplate": template + name}
    limits = [
        "" if pd.isna(start) or pd.isna(end) else f" ({_short(start)} to {_short(end)})"
        for start, end in zip(rows[low], rows[high], strict=True)
    ]
    return {"customdata": limits, "hovertemplate": f"{template}%{{customdata}}{name}"}


def _short(number: float) -> str:
    """Give four figures, as the tooltip does for the value, but never a power of ten for a large number."""
    return (f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}").replace("-", "−")


def _rings(rows: pd.DataFrame, chart: Lines, colour: str) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "x": values(rows[chart.x]),
        "y": values(rows[chart.y]),
        "marker": {"symbol": "circle-open", "size": 13, "color": colour, "line": {"width": 1.8}},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _band(rows: pd.DataFrame, x: str, low: str, high: str, colour: str) -> Spec:
    """One closed outline for each unbroken stretch."""
    known = rows[low].notna() & rows[high].notna()
    xs: list[Any] = []
    ys: list[Any] = []
    for _, stretch in rows[known].groupby((~known).cumsum()[known].to_numpy()):
        xs += [*values(stretch[x]), *values(stretch[x])[::-1], None]
        ys += [*values(stretch[low]), *values(stretch[high])[::-1], None]
    return {
        "type": "scatter",
        "mode": "none",
        "x": xs,
        "y": ys,
        "fill": "toself",
        "fillcolor": palette.faded(colour, 0.13),
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _whiskers(rows: pd.DataFrame, centre: str, low: str | None, high: str | None, colour: str) -> Spec:
    if not (low and high):
        return {"visible": False}
    return {
        "array": values(rows[high] - rows[centre]),
        "arrayminus": values(rows[centre] - rows[low]),
        "color": colour,
        "thickness": 2,
        "width": 0,
    }
