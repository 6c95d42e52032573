"""Choose the cell of a run that is streamed, and say what that choice costs."""

from collections.abc import Mapping
from typing import Any

from backthrough.errors import InputError


def cell_to_stream(results: Mapping[str, Any], asked: str | None, best_cell: str) -> tuple[str, list[str]]:
    """Return the cell's name and, if the verdict names another model, a sentence that compares the two."""
    name, models, metric = asked or str(results["best"]), results["models"], results["metrics"][0]
    if name not in models or models[name]["kind"] == "cell":
        return name, []
    theirs, own = (models[each]["test"].get(metric["key"]) for each in (name, best_cell))
    cost = f"Only a cell can be streamed or written as C, and {name} is none. The best cell is {best_cell}"
    if None not in (theirs, own):
        cost += f", whose test {metric['label']} is {own:.4g} against {theirs:.4g}"
    if asked:
        raise InputError(f"{cost}. Give --model {best_cell}.")
    return best_cell, [f"{cost}."]
