"""`demo memory` lets a plain RNN fail, runs again with the advice that this gave, and says what was gained."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from backthrough.cli.results import show
from backthrough.compare import compare
from backthrough.console import plain_console, say
from backthrough.demo import memory
from backthrough.errors import InputError
from backthrough.files import write_outputs
from backthrough.flow.charts import SUMMARY
from backthrough.runs import Run
from backthrough.tables.write import csv_bytes


def run_twice(given: Mapping[str, Any]) -> None:
    console, options = plain_console(), {**memory.OPTIONS, **given}
    folder = Path(options.pop("out", None) or Path("runs", "demo-memory")).expanduser()
    data, content = folder / "memory.csv", csv_bytes(memory.table())
    if data.exists() and data.read_bytes() != content and not options.get("overwrite"):
        raise InputError(f"{data} holds other data. Give another --out, or --overwrite to replace it.")
    write_outputs({data: content})
    say(console, f"{memory.STORY}\n")
    first = compare("sequences", data, {**options, "out": folder / "first"}, stderr=False)
    show(first, data)
    if not (advised := flags_in(first.results["advice"])):
        say(console, "\nThat run advised no change, so there is no second one.")
        return
    typed = " ".join(f"--{name} {value}" for name, value in advised.items())
    say(console, f"\nThe same again, with the advice: {typed}\n", "bold")
    options |= {name.replace("-", "_"): value for name, value in advised.items()}
    second = compare("sequences", data, {**options, "out": folder / "advised"}, stderr=False)
    show(second, data)
    say(console, "\nWhat the advice gained", "bold")
    for when, run in ("Before", first), ("After", second):
        say(console, f"{when}: {_outcome(run)}", bullet="- ")
    say(console, f"Always guessing the mean has a test RMSE of {first.scores['rmse']['mean']:.2g}.")


def flags_in(advice: list[str]) -> dict[str, str]:
    """Collect the flags that the advice gives with a value, as in `--init chrono`."""
    code = re.findall("`(.*?)`", " ".join(advice))
    return dict(pair for each in code for pair in re.findall(r"--([a-z-]+) ([^\s-]\S*)", each))


def _outcome(run: Run) -> str:
    if (cell := run.results["best_cell"]) is None:
        return "every cell diverged."
    score = f"{cell} has a test RMSE of {run.scores['rmse'][cell]:.2g}."
    if not (file := run.path / "figures" / f"{SUMMARY}.csv").exists():
        return score
    flow = pd.read_csv(file, index_col="Cell").loc[cell]
    return (
        f"{score} Its gradient {flow['Gradient']}: over the {memory.STEPS} steps it is multiplied by "
        f"{10 ** flow['log10 trained']:.1g}."
    )
