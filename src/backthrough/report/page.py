"""A page as one HTML file that needs no network."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from backthrough.figures import Chart, Figure, Heatmap, Page, Passages, Table, palette, tiles
from backthrough.figures.drawing import draw
from backthrough.figures.traces import groups, text
from backthrough.report.terms import Glossary
from backthrough.stats.wording import decimals

_MOST_TILES = 1_000_000  # A table of n rows can span a grid of n² tiles.
_MOST_EMBEDDED = 2**20  # A CSV of more bytes stays in the run folder.
_WRITTEN_NUMBER = re.compile(r"–|(< )?\d+\.\d+|[\d,.]+ to [\d,.]+")  # such as a p-value or an interval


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


def render(page: Page, read_csv: Callable[[str], bytes]) -> str:
    """Draw the page. `read_csv` gives a figure's file by its name."""
    colours, glossary = palette.model_colours(page.models), Glossary(page.models, page.meanings)
    return template("report").render(
        page=page,
        colours=colours,
        numbers=_numbers(page),
        view=lambda figure: _view(figure, colours),
        new_terms=glossary.new_in,
        words_of=lambda figure: _words(figure, colours),
        embedded=lambda figure: _embedded(figure, read_csv),
        saved=lambda figure, panel: _saved(page, figure, panel),
        plotly=Markup(get_plotlyjs()),
    )


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("backthrough.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"prose": _prose, "rough": _rough}
    return environment.get_template(f"{name}.html.jinja")


def _numbers(page: Page) -> dict[str, str]:
    """Number the tables and the charts, so that a sentence can name its source on paper too."""
    counts, numbers = Counter[str](), {}
    for figure in (figure for section in page.sections for figure in section.figures):
        kind = (
            "Table" if isinstance(figure, Table) or getattr(figure, "digits", None) is not None else "Figure"
        )
        counts[kind] += 1
        numbers[figure.name] = f"{kind} {counts[kind]}"
    return numbers


def _words(figure: Figure, models: Mapping[str, str]) -> Iterator[str]:
    """List the labels of a figure in which a term may stand. Users' own texts are not among them."""
    yield from (figure.title, figure.note)
    if isinstance(figure, Chart):
        yield from (figure.x_title, figure.y_title)
        yield from (name for name, _ in groups(figure.data, figure.panel))
    elif isinstance(figure, Table) and not figure.file_only:
        yield from map(str, figure.data.columns)
    for column in figure.data.columns.intersection(["model", "Model"]):
        yield from (name for name in figure.data[column].unique() if name in models)


def _embedded(figure: Figure, read_csv: Callable[[str], bytes]) -> str | None:
    """Give a figure's CSV as a link that works wherever the page is sent."""
    if getattr(figure, "file_only", False) or len(content := read_csv(figure.name)) > _MOST_EMBEDDED:
        return None
    return f"data:text/csv;base64,{base64.b64encode(content).decode()}"


def _saved(page: Page, figure: Figure, panel: str) -> dict[str, str]:
    """Name a chart, and its file, for when it stands alone."""
    stem = "-".join(re.findall(r"\w+", f"{figure.name} {panel}"))
    return {
        "title": text(f"{figure.title}: {panel}" if panel else figure.title),
        "source": text(f"{page.title} · {page.subtitle}"),
        "filename": stem[:100],
    }


def _prose(words: str) -> Markup:
    """Escape `words`, and set what is in backticks as code."""
    pieces = words.split("`")
    if len(pieces) % 2 == 0:
        return escape(words)
    return Markup().join(_code(piece) if at % 2 else piece for at, piece in enumerate(pieces))


def _code(words: str) -> Markup:
    """A flag would otherwise break at its hyphens. What is too long for a phone must still break."""
    if len(words) <= 32:
        return Markup('<code class="whole">{}</code>').format(words)
    cut = flag.end() if (flag := re.match(r"--[\w-]{1,30}", words)) else 0
    return Markup('<code><span class="whole">{}</span>{}</code>').format(words[:cut], words[cut:])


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
                "corner": figure.y_title or figure.y.capitalize(),
                "labels": [str(label) for label in labels],
                "counts": columns_of(
                    figure.data.groupby(figure.y)[list(figure.counts)].first().reindex(labels)
                ),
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
            return {
                "kind": "table",
                "columns": columns_of(figure.data, figure.digits),
                "rows": len(figure.data),
            }
        case Passages():
            texts = figure.data.groupby(figure.passage, sort=False)
            return {"kind": "passages", "passages": [_passage(figure, words) for _, words in texts]}
    raise TypeError(f"{type(figure).__name__} is not a kind of figure")


def columns_of(data: pd.DataFrame, digits: int | None = None) -> list[_Column]:
    """Write out a table's cells, with the decimals that each column needs unless `digits` is given."""
    return [_column(str(name), cells, digits) for name, cells in data.items()]


def _column(heading: str, cells: "pd.Series[Any]", digits: int | None) -> _Column:
    if cells.dtype.kind not in "iuf":
        texts = ["–" if pd.isna(cell) else str(cell) for cell in cells]
        return _Column(heading, texts, numeric=all(map(_WRITTEN_NUMBER.fullmatch, texts)))
    known = cells.dropna().astype(float)
    if digits is None or cells.dtype.kind != "f":
        # As many decimals as the smaller values need, but none that are zero in every row.
        sizes = known[known != 0].abs()
        most = decimals(max(sizes.min(), sizes.median() / 3)) if len(sizes) else 0
        digits = next((count for count in range(most) if known.round(count).equals(known)), most)
        texts = [
            "–" if pd.isna(cell) else _number(cell, 0 if abs(cell) >= 10_000 else digits) for cell in cells
        ]
        return _Column(heading, texts, numeric=True)
    return _Column(heading, [_number(cell, digits) for cell in cells], numeric=True)


def _number(value: float, digits: int) -> str:
    return "–" if pd.isna(value) else f"{value:z,.{digits}f}".replace("-", "−")


def _tiles(chart: Heatmap, title: str, data: pd.DataFrame, labels: "pd.Series[Any]", digits: int) -> _Tiles:
    scale, grid = tiles.Scale.of(chart, data), tiles.grid(chart, data).reindex(labels)
    rows = [
        [(_number(value, digits), "none" if pd.isna(value) else scale.colour(value)) for value in row]
        for row in grid.to_numpy()
    ]
    return _Tiles(title or chart.x_title, [str(name) for name in grid.columns], rows)


def _passage(figure: Passages, words: pd.DataFrame) -> _Passage:
    weights = words[figure.weight].fillna(0)
    shares = weights / (weights.abs().max() or 1)
    shades = [
        palette.faded(palette.FOR if share > 0 else palette.AGAINST, 0.6 * abs(share)) for share in shares
    ]
    return _Passage(str(words[figure.heading].iloc[0]), list(zip(words[figure.word], shades, strict=True)))
