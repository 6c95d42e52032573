"""A run on the screen: the table of scores, the advice, the verdict and what to type next."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from backthrough.console import duration, plain_console, printable, say
from backthrough.runs import Run
from backthrough.stats import Metric
from backthrough.stats.wording import decimals
from backthrough.wording import listed, quoted


def show(run: Run, data: Path | None = None, *, titled: bool = False) -> None:
    console, results = plain_console(), run.results
    if titled:
        say(console, results["title"], "bold")
    say(console, "")
    _print_table(console, results)
    say(console, "")
    for finding in results["findings"]:
        say(console, finding.replace("`", ""), bullet="- ")
    if results["advice"]:
        say(console, "\nWhat to change", "bold")
    for advice in results["advice"]:
        say(console, advice.replace("`", ""), bullet="- ")
    console.print(printable(f"\nReport: {run.report}"), soft_wrap=True)  # on one line, to be clicked
    say(console, "")
    say(console, results["verdict"].replace("`", ""), "bold")
    known = run.settings.get("known") if results.get("learned") is not False else None
    when = f", once the file has future rows that give {listed(map(quoted, known), 3)}" if known else ""
    console.print(printable(f"\nNext{when}: {_next_command(run, data)}"), soft_wrap=True)


def _next_command(run: Run, data: Path | None) -> str:
    """Where nothing was learned there is nothing to predict with, and other inputs or settings come next."""
    if run.results.get("learned") is False:
        words = ["compare", str(run.results.get("task")), "--help"]
    else:
        folder = run.path
        with suppress(ValueError):
            folder = folder.relative_to(Path.cwd())
        words = ["predict", _argument(folder), _argument(data or Path("FILE"))]
        # The folder may be a stranger's, so the files that it names are not offered to be run.
        if own := [f"FILE.py:{spec.rpartition(':')[2]}" for spec in run.settings["cells"] if ":" in spec]:
            words += ["--cells", ",".join(own)]
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["backthrough", *words])


def _argument(path: Path) -> str:
    """A path that starts with a hyphen would be taken for a flag."""
    return f"{os.curdir}{os.sep}{path}" if str(path).startswith("-") else str(path)


def _print_table(console: Console, results: dict[str, Any]) -> None:
    """A terminal gets as many of the further scores as fit; a file or pipe gets them all."""
    roomy = console.options.update_width(10_000)
    for scores in range(len(results["metrics"]), 0, -1):
        table = _table(results, results["metrics"][:scores])
        table.width = console.measure(table, options=roomy).maximum
        if not console.is_terminal or table.width <= console.width:
            break
    console.print(table, crop=False, width=None if console.is_terminal else table.width)


def _table(results: dict[str, Any], metrics: Sequence[dict[str, Any]]) -> Table:
    models = results["models"].values()
    columns: dict[str, list[str]] = {}
    for metric in metrics:
        values = [model["test"].get(metric["key"]) for model in models]
        digits = _digits(values)
        heading = printable(Metric(**metric).heading)
        columns[heading] = [
            _fixed(value, digits) if model["test"] else "diverged" if metric is metrics[0] else ""
            for value, model in zip(values, models, strict=True)
        ]
        if metric is metrics[0]:
            columns["95% interval"] = [_interval(model.get("interval"), digits) for model in models]
    columns["Weights"] = [f"{model['weights']:,}" if "weights" in model else "" for model in models]
    columns["Time a fit"] = [duration(model["seconds"]) if "weights" in model else "" for model in models]

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1), collapse_padding=True)
    table.add_column("Test scores", no_wrap=True)
    for heading in columns:
        table.add_column(heading, justify="right", no_wrap=True)
    for name, *cells in zip(results["models"], *columns.values(), strict=True):
        table.add_row(printable(name), *cells, style="bold" if name == results["best"] else None)
    return table


def _digits(values: Sequence[float | None]) -> int:
    """One number of decimals for a column, from its middling value."""
    sizes = sorted(abs(value) for value in values if value)
    return decimals(sizes[len(sizes) // 2] if sizes else 0)


def _fixed(value: float | None, digits: int) -> str:
    return "undefined" if value is None else f"{value:,.{digits}f}"


def _interval(ends: Sequence[float | None] | None, digits: int) -> str:
    return "" if ends is None or None in ends else " to ".join(_fixed(end, digits) for end in ends)
