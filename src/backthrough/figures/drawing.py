"""Charts as Plotly figures: a panel at a time for the report, or all in one for a notebook."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backthrough.figures import palette, traces
from backthrough.figures.kinds import Bars, Chart, Heatmap, Intervals, Lines, Points
from backthrough.figures.tiles import Scale
from backthrough.figures.traces import Spec, groups, text

_DASHES = ("solid", "dot", "dash", "dashdot")
_LONGEST_TICK = 24  # characters; hovering shows the rest
_STYLE: Spec = {
    "font": {
        "family": "system-ui, -apple-system, 'Segoe UI', sans-serif",
        "size": 12,
        "color": palette.MUTED,
    },
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "hoverlabel": {"bgcolor": "white", "bordercolor": palette.GRID, "font": {"color": palette.INK}},
    "bargap": 0.3,
}


@dataclass(frozen=True)
class Key:
    """An entry of a legend."""

    label: str
    colour: str
    mark: str  # "dot", "dot hollow", or "line-" and a dash


@dataclass(frozen=True)
class Panel:
    title: str
    data: list[Spec]
    layout: Spec
    least_width: int  # in pixels; panels stand side by side only if each gets so many


@dataclass(frozen=True)
class Drawing:
    panels: list[Panel]
    legend: list[Key]
    scale: Scale | None  # of colours, if the panels share one
    wide: bool  # whether each panel wants a row of its own


def draw(chart: Chart, model_colours: Mapping[str, str]) -> Drawing:
    by = getattr(chart, "by", None)
    coloured = by or (chart.y if isinstance(chart, Intervals) else None)
    colours = palette.series_colours(_names(chart.data, coloured), model_colours)
    if isinstance(chart, Intervals) and not by:  # rows that are not models need no colours of their own
        colours = {name: model_colours.get(name, palette.INK) for name in colours}
    dashes = dict(zip(_names(chart.data, getattr(chart, "dash", None)), itertools.cycle(_DASHES)))
    panels = []
    for title, data in groups(chart.data, chart.panel):
        # A panel named after a model, with one series in it, takes the model's colour.
        own = {"": model_colours[title]} if title in model_colours else {}
        marks = _marks(chart, data, colours | own, dashes)
        panels.append(Panel(title, marks, _layout(chart, data), _least_width(chart, data)))

    mark = "line-solid" if isinstance(chart, Lines) else "dot"
    legend = [
        Key(name, colour, "dot hollow" if name == palette.OBSERVED else mark)
        for name, colour in colours.items()
        if by
    ]
    legend += [Key(name, palette.MUTED, f"line-{dash}") for name, dash in dashes.items() if name]
    wide = chart.data[chart.x].dtype.kind == "M" or isinstance(chart, Heatmap)
    scale = Scale.of(chart, chart.data) if isinstance(chart, Heatmap) and chart.shared_scale else None
    return Drawing(panels, legend, scale, wide)


def to_plotly(chart: Chart) -> Any:
    """One `plotly.graph_objects.Figure`, with the panels in a grid."""
    from plotly.subplots import make_subplots

    panels = draw(chart, {}).panels
    columns = max(1, min(len(panels), 2))
    rows = max(1, math.ceil(len(panels) / columns))
    figure = make_subplots(rows, columns, subplot_titles=[text(panel.title) for panel in panels])
    in_legend: set[str] = {""}
    for at, panel in enumerate(panels):
        place = {"row": at // columns + 1, "col": at % columns + 1}
        for trace in panel.data:
            if trace["type"] == "heatmap":
                trace["showscale"] = at == 0 and (chart.shared_scale or len(panels) == 1)
            elif trace.get("showlegend", True):
                trace["showlegend"] = trace["name"] not in in_legend
                in_legend.add(trace["name"])
            figure.add_trace(trace, **place)
        figure.update_xaxes(panel.layout["xaxis"], **place).update_yaxes(panel.layout["yaxis"], **place)
        for rule in panel.layout["shapes"]:
            figure.add_shape(rule, **place)
    height = 120 + rows * max((panel.layout["height"] for panel in panels), default=0)
    return figure.update_layout(_STYLE, template="none", title=text(chart.title), height=height)


def _names(data: pd.DataFrame, column: str | None) -> list[str]:
    return [name for name, _ in groups(data, column)]


def _marks(
    chart: Chart, data: pd.DataFrame, colours: Mapping[str, str], dashes: Mapping[str, str]
) -> list[Spec]:
    match chart:
        case Lines():
            return traces.lines(chart, data, colours, dashes)
        case Points():
            return traces.points(chart, data, colours)
        case Bars():
            return traces.bars(chart, data, colours)
        case Intervals():
            return traces.intervals(chart, data, colours)
        case Heatmap():
            return traces.heatmap(chart, data)
    raise TypeError(f"{type(chart).__name__} is not a kind of chart")


def _layout(chart: Chart, data: pd.DataFrame) -> Spec:
    x = _axis(data[chart.x], chart.x_title, log=getattr(chart, "log_x", False))
    y = _axis(data[chart.y], chart.y_title, log=getattr(chart, "log_y", False))
    height = 260 if chart.panel else 320
    if isinstance(chart, Intervals):
        rows = traces.values(data[chart.y].drop_duplicates())
        y |= {"type": "linear", "range": [len(rows) - 0.5, -0.5], "showgrid": False, "dtick": None}
        y |= _ticks(data[chart.y], range(len(rows)))
        height = 60 + 22 * len(rows) + 10 * len(data)
    elif isinstance(chart, Heatmap):
        y["showgrid"] = x["showgrid"] = False
        if y["type"] == "category":
            y["autorange"] = "reversed"
            row = 15 if data[chart.y].nunique() > 16 else 22
            height = 70 + row * data[chart.y].nunique() + 50 * (x["type"] == "category")
    else:
        x |= {"showgrid": False, "showline": True, "ticks": "outside"}
        if chart.panel and chart.shared_scale:
            y["autorangeoptions"] = {"include": _extent(chart, chart.y)}
    if isinstance(chart, Intervals) and chart.panel and chart.shared_scale:
        x["autorangeoptions"] = {"include": _extent(chart, chart.x)}
    return _STYLE | {
        "xaxis": x,
        "yaxis": y,
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "minreducedheight": 16,  # A panel of one row must still make room for its axis.
        "showlegend": False,
        "hovermode": "x unified" if isinstance(chart, Lines) else "closest",
        "shapes": _rules(chart),
    }


def _axis(column: "pd.Series[Any]", title: str, *, log: bool) -> Spec:
    axis: Spec = {
        "title": {"text": text(title), "standoff": 10, "font": {"size": 12}},
        "automargin": True,
        "zeroline": False,
        "showline": False,
        "ticks": "",
        "gridcolor": palette.GRID,
        "linecolor": "#c5ccd3",
        "tickcolor": "#c5ccd3",
        "ticklen": 4,
        "ticklabelstandoff": 4,
    }
    if column.dtype.kind == "M":
        return axis | {"type": "date"}
    if column.dtype.kind not in "iuf":
        return axis | {"type": "category"} | _ticks(column, traces.values(column.drop_duplicates()))
    axis |= {"type": "log" if log else "linear", "exponentformat": "power", "minexponent": 5}
    if log:
        positive = column[column > 0]
        few_decades = len(positive) and 2 < positive.max() / positive.min() < 1000
        axis |= {"minorloglabels": "complete", "tickformat": ",.6~g"}
        return axis | {"dtick": "D2"} if few_decades else axis  # D2 is 1, 2, 5, 10
    whole = len(column) and (column % 1 == 0).all() and 0 < column.max() - column.min() <= 6
    return axis | {"dtick": 1} if whole else axis


def _ticks(column: "pd.Series[Any]", places: Iterable[Any]) -> Spec:
    labels = [str(label) for label in column.drop_duplicates()]
    wrapped = [textwrap.wrap(label, _LONGEST_TICK, max_lines=2, placeholder="…") for label in labels]
    return {
        "tickvals": list(places),
        "ticktext": ["<br>".join(map(text, lines)) for lines in wrapped],
        "tickfont": {"color": palette.INK, "size": 11 if any(len(lines) > 1 for lines in wrapped) else 12},
    }


def _extent(chart: Chart, column: str) -> list[float]:
    columns = [name for name in (column, getattr(chart, "low", None), getattr(chart, "high", None)) if name]
    numbers = chart.data[columns].to_numpy(float)
    numbers = numbers[np.isfinite(numbers) & ((numbers > 0) | (not getattr(chart, "log_y", False)))]
    return [float(numbers.min()), float(numbers.max())] if numbers.size else []


def _rules(chart: Chart) -> list[Spec]:
    line = {"type": "line", "line": {"color": palette.MUTED, "width": 1}}
    if isinstance(chart, Points) and chart.diagonal and (ends := _extent(chart, chart.x)):
        return [line | {"x0": ends[0], "y0": ends[0], "x1": ends[1], "y1": ends[1], "xref": "x", "yref": "y"}]
    at = getattr(chart, "reference", None)
    if at is None:
        return []
    along, across = "xy" if isinstance(chart, Intervals) else "yx"
    rule = {f"{along}0": at, f"{along}1": at, f"{across}0": 0, f"{across}1": 1}
    refs = {f"{along}ref": along, f"{across}ref": f"{across} domain"}
    return [line | rule | refs]


def _least_width(chart: Chart, data: pd.DataFrame) -> int:
    if data[chart.x].dtype.kind == "O":
        return 80 + 24 * data[chart.x].nunique()
    return 0
