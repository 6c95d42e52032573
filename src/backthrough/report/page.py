"""A page as one HTML file that needs no network."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from backthrough.figures import Chart, Figure, Heatmap, Page, Passages, Table, palette, tiles
from backthrough.figures.drawing import draw
from backthrough.figures.traces import groups
from backthrough.stats.wording import decimals

_MOST_TILES = 1_000_000  # A table of n rows can span a grid of n² tiles.
_WRITTEN_NUMBER = re.compile(r"–|(< )?\d+\.\d+")  # such as a p-value


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]
    numeric: bool


@dataclass(frozen=True)
class _Tiles:
    """A heat map's panel. All panels stand side by side in one table, and so have the same rows."""

    title: str
    columns: list[str]
    rows: list[list[tuple[str, str]]]  # each number with its background


@dataclass(frozen=True)
class _Passage:
    heading: str
    words: list[tuple[str, str]]  # each with its background


def render(page: Page) -> str:
    colours = palette.model_colours(page.models)
    return _template().render(
        page=page,
        colours=colours,
        view=lambda figure: _view(figure, colours),
        plotly=Markup(get_plotlyjs()),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("backthrough.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"prose": _prose, "rough": _rough}
    return environment.get_template("report.html.jinja")


def _prose(text: str) -> Markup:
    """Escape `text`, and set what is in backticks as code."""
    pieces = text.split("`")
    if len(pieces) % 2 == 0:
        return escape(text)
    return Markup().join(_code(piece) if at % 2 else piece for at, piece in enumerate(pieces))


def _code(text: str) -> Markup:
    """A flag would otherwise break at its hyphens. What is too long for a phone must still break."""
    return Markup('<code class="whole">{}</code>' if len(text) <= 32 else "<code>{}</code>").format(text)


def _rough(value: float, span: float) -> str:
    """An end of a colour scale, to about a hundredth of its span."""
    return f"{round(value, decimals(span) - 1):z,.10g}".replace("-", "−")


def _view(figure: Figure, colours: Mapping[str, str]) -> dict[str, Any]:
    """What the template needs to show a figure."""
    if figure.data.empty:
        return {"kind": "empty"}
    if isinstance(figure, Heatmap) and tiles.count(figure) > _MOST_TILES:
        return {"kind": "too large"}
    match figure:
        case Heatmap(digits=int(digits)):
            labels = tiles.order(figure, figure.data, figure.y)
            return {
                "kind": "tiles",
                "labels": [str(label) for label in labels],
                "panels": [
                    _tiles(figure, *panel, labels, digits) for panel in groups(figure.data, figure.panel)
                ],
                "scale": tiles.Scale.of(figure, figure.data) if figure.shared_scale else None,
            }
        case Chart():
            return {"kind": "chart", "drawing": draw(figure, colours)}
        case Table() if figure.file_only:
            return {"kind": "file", "rows": len(figure.data)}
        case Table():
            columns = [_column(str(name), cells, figure.digits) for name, cells in figure.data.items()]
            return {"kind": "table", "columns": columns, "rows": len(figure.data)}
        case Passages():
            texts = figure.data.groupby(figure.passage, sort=False)
            return {"kind": "passages", "passages": [_passage(figure, words) for _, words in texts]}
    raise TypeError(f"{type(figure).__name__} is not a kind of figure")


def _column(heading: str, cells: "pd.Series[Any]", digits: int | None) -> _Column:
    if cells.dtype.kind not in "iuf":
        texts = ["–" if pd.isna(cell) else str(cell) for cell in cells]
        return _Column(heading, texts, numeric=all(map(_WRITTEN_NUMBER.fullmatch, texts)))
    known = cells.dropna().astype(float)
    if digits is None or cells.dtype.kind != "f":
        # As many decimals as the smaller values need, but none that are zero in every row.
        most = decimals(max(known.abs().min(), known.abs().median() / 3)) if len(known) else 0
        digits = next((count for count in range(most) if known.round(count).equals(known)), most)
    return _Column(heading, [_number(cell, digits) for cell in cells], numeric=True)


def _number(value: float, digits: int) -> str:
    return "–" if pd.isna(value) else f"{value:z,.{digits}f}".replace("-", "−")


def _tiles(chart: Heatmap, title: str, data: pd.DataFrame, labels: "pd.Series[Any]", digits: int) -> _Tiles:
    scale, grid = tiles.Scale.of(chart, data), tiles.grid(chart, data).reindex(labels)
    rows = [
        [(_number(value, digits), "none" if pd.isna(value) else scale.colour(value)) for value in row]
        for row in grid.to_numpy()
    ]
    return _Tiles(title, [str(name) for name in grid.columns], rows)


def _passage(figure: Passages, words: pd.DataFrame) -> _Passage:
    weights = words[figure.weight].fillna(0)
    shares = weights / (weights.abs().max() or 1)
    shades = [
        palette.faded(palette.FOR if share > 0 else palette.AGAINST, 0.6 * abs(share)) for share in shares
    ]
    return _Passage(str(words[figure.heading].iloc[0]), list(zip(words[figure.word], shades, strict=True)))
