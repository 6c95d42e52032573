"""`backthrough preview`: what was understood of a file, before anything is trained."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from backthrough.cli.flags import with_flags
from backthrough.errors import InputError
from backthrough.settings.reading import SeriesOptions

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console

    from backthrough.tables import Recipe, Table

_MOST_COLUMNS = 100
_FIRST_ROWS = 5


@with_flags(SeriesOptions)
def preview(file: Annotated[Path, Parameter(help="The data.")], /, **options: Any) -> None:
    """Show how a table is read: its columns, its time, and everything dropped, filled or guessed."""
    from backthrough.console import plain_console, printable
    from backthrough.tables.preview import understand

    table, recipe, refusal = understand(file, SeriesOptions(**options))
    console = plain_console()
    if not console.is_terminal:
        console.width = 200
    for note in table.notes:
        console.print(printable(note), soft_wrap=True)
    _print_columns(console, table, recipe)
    _print_frame(console, table.frame.head(_FIRST_ROWS).iloc[:, : console.width // 18].map(_shown))
    if refusal is not None:
        raise InputError(refusal)


def _print_columns(console: "Console", table: "Table", recipe: "Recipe | None") -> None:
    from backthrough.tables.preview import describe_columns

    columns = describe_columns(table, recipe)
    _print_frame(console, columns.head(_MOST_COLUMNS))
    if len(columns) > _MOST_COLUMNS:
        console.print(f"and {len(columns) - _MOST_COLUMNS:,} more columns")


def _print_frame(console: "Console", frame: "pd.DataFrame") -> None:
    from rich import box
    from rich.table import Table

    from backthrough.console import printable

    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in frame.columns:
        shown.add_column(printable(name), overflow="fold", justify="right" if name == "Missing" else "left")
    for row in frame.itertuples(index=False):
        shown.add_row(*map(printable, row))
    console.print()
    console.print(shown)


def _shown(cell: object) -> str:
    text = f"{cell:.10g}" if isinstance(cell, float) else " ".join(str(cell).split())
    return "" if cell != cell else text if len(text) <= 40 else text[:37] + "..."
