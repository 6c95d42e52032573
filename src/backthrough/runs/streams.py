"""Choose the model of a run that is streamed or exported, and say what that choice costs."""

from collections.abc import Mapping
from typing import Any

from backthrough.errors import InputError
from backthrough.runs.models import ModelStore


def cell_to_stream(results: Mapping[str, Any], asked: str | None, best_cell: str) -> tuple[str, list[str]]:
    """Return the cell's name and, if the verdict names another model, a sentence that compares the two."""
    name, models = asked or str(results["best"]), results["models"]
    if name not in models or models[name]["kind"] == "cell":
        return name, []
    why = f"Only a cell can be streamed or written as C, and {name} is none. The best cell is"
    return _instead(results, name, best_cell, why, refuse=bool(asked))


def model_to_export(
    results: Mapping[str, Any], store: ModelStore, asked: str | None
) -> tuple[str, list[str]]:
    """Do the same for ONNX, where the model that did best on validation data stands in for one that has no graph."""
    name, models = asked or str(results["best"]), results["models"]
    if not (barred := {each.name for each in store.preparation.baselines if not each.exportable} & {*models}):
        return name, []

    def barred_in(name: str) -> set[str]:
        outcome = store.folder.read_fit(store.choose(name))[0].outcome
        return barred & {name, *dict(outcome.members if outcome else ())}

    if not (held := barred_in(name := store.choose(name).name)):
        return name, []
    scores = {each: models[each]["validation"].get(store.metric.key) for each in models}
    others = [each for each in models if scores[each] is not None and not barred_in(each)]
    trivial = {each.name for each in store.preparation.baselines if each.trivial}
    other = min(others, key=lambda each: (each in trivial, store.metric.loss(scores[each])))
    subject = name if name in held else f"{name} holds {min(held)}, which"
    why = f"{subject} cannot be exported. The best fitted model without it is"
    return _instead(results, name, other, why, refuse=bool(asked))


def _instead(
    results: Mapping[str, Any], name: str, other: str, why: str, *, refuse: bool
) -> tuple[str, list[str]]:
    metric, cost = results["metrics"][0], f"{why} {other}"
    theirs, own = (results["models"][each]["test"].get(metric["key"]) for each in (name, other))
    if None not in (theirs, own):
        cost += f", whose test {metric['label']} is {own:.4g} against {theirs:.4g}"
    if refuse:
        raise InputError(f"{cost}. Give --model {other}.")
    return other, [f"{cost}."]
