"""From the stored fits to the verdict, `results.json` and the report.

Everything is read back from the folder, so a resumed run cannot differ from an unbroken one.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import pandas as pd

from backthrough import flow, uses
from backthrough.compare.advice import advise, convergence
from backthrough.compare.fitter import Fitter
from backthrough.compare.methods import software, testing_methods, training_methods
from backthrough.compare.search import Search, search_section
from backthrough.compare.usage import examine
from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.report import write_report
from backthrough.runs import FitKey, RunFolder
from backthrough.runs.models import ModelStore
from backthrough.stats import Contender, Metric, Verdict, describe, judge
from backthrough.tasks import Fit, Outcome, Results

KINDS = ("cell", "blend", "baseline")


class _Judged(NamedTuple):
    fits: list[Fit]
    by_name: dict[str, list[Fit]]
    models: dict[str, dict[str, Any]]
    verdict: Verdict
    best_cell: str | None


def chosen_models(fitter: Fitter, folder: RunFolder) -> tuple[str, str | None]:
    """Name the model, and the cell, that did best on validation data."""
    judged = _judge(fitter, folder)
    return judged.verdict.best, judged.best_cell


def _judge(fitter: Fitter, folder: RunFolder) -> _Judged:
    metric = fitter.task.metrics[0]
    fits = [folder.read_fit(key)[0] for key in fitter.plan()]
    names = dict.fromkeys(fit.name for fit in sorted(fits, key=lambda fit: KINDS.index(fit.kind)))
    by_name = {name: [fit for fit in fits if fit.name == name] for name in names}
    trivial = [fit for fit in fits if fit.name in fitter.task.trivial]
    outcomes = {name: _outcomes(own, trivial or fits, metric) for name, own in by_name.items()}
    models = {name: _describe(by_name[name], outcomes[name]) for name in names}
    contenders = [_contender(by_name[name][0], outcomes[name], models[name], metric) for name in names]
    contenders = [replace(each, searched=(each.name, 0) in fitter.tuned) for each in contenders]
    verdict = judge([replace(each, trivial=each.name in fitter.task.trivial) for each in contenders], metric)
    for name in verdict.scores:
        models[name]["interval"] = verdict.interval(name)
    best_cell = next((name for name in verdict.scores if name in fitter.cells), None)
    return _Judged(fits, by_name, models, verdict, best_cell)


def summarise(
    fitter: Fitter,
    folder: RunFolder,
    data_name: str,
    refits: Sequence[FitKey] = (),
    handover: str = "",
    *,
    search: Search | None = None,
) -> dict[str, Any]:
    """Write the report, and return the content of `results.json`. `handover` tells of the `refits`."""
    task, plan, manifest = fitter.task, fitter.plan(), folder.read_manifest()
    metric = task.metrics[0]
    fits, by_name, models, verdict, best_cell = _judge(fitter, folder)
    store = ModelStore(folder, manifest, plan, metric, fitter.cells)
    results = Results(
        fits=tuple(fit for group in by_name.values() for fit in group if fit.outcome),
        best=verdict.best,
        best_cell=best_cell,
        load=store.load,
        seed=_seed_handed_over(store, verdict.best),
        learned=verdict.learned,
    )
    subject = task.subject(results)
    sentences, details = describe(verdict, subject)
    usage, told = examine(fitter, results)
    records = {fit.name: fit.flow for fit in fits if fit.flow}
    findings = [
        *details,
        *task.findings(results),
        *told,
        *(search.findings() if search else ()),
        *filter(None, [handover]),
    ]
    advice = [*advise(task, fits, models, verdict, best_cell, usage), *task.advice()]
    methods = [
        task.methods(results),
        search.methods() if search else "",
        training_methods(task, fits),
        testing_methods(task, fits, verdict),
        f"{handover} No score comes from a refit." if refits else "",
        software(manifest.versions),
    ]
    write_report(
        folder.path,
        title=task.title(),
        subtitle=data_name,
        verdict=verdict,
        subject=subject,
        sentences=sentences,
        command="" if verdict.learned is False else "backthrough predict RUN FILE",
        metrics=task.metrics,
        findings=findings,
        loss_name=task.loss_name,
        models=models,
        pooling=task.pooling(),
        history=_history(results),
        convergence=convergence(task, [*map(results.typical, results.cells)], verdict),
        advice=advice,
        sections=[
            *task.sections(results),
            *([search_section(search)] if search else []),
            *([uses.section(*usage)] if usage else []),
            *([flow.section(records)] if records else []),
            Section(title="How the data was read", items=task.notes),
        ],
        methods=" ".join(filter(None, methods)),
        footer=", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
    )
    return {
        "task": manifest.task,
        "title": task.title(),
        "best": verdict.best,
        "best_cell": best_cell,
        "verdict": " ".join(sentences),
        "learned": verdict.learned,
        "findings": findings,
        "advice": advice,
        "models": models,
        "metrics": [asdict(each) for each in task.metrics],
        "comparisons": [asdict(each) for each in verdict.comparisons],
        "notes": task.notes,
        "fits": plan,
        "refits": refits,
        "handover": handover,
        "search": search and search.to_dict(),
    }


def _seed_handed_over(store: ModelStore, name: str) -> int | None:
    try:
        return store.choose(name).seed
    except InputError:  # Its last fit diverged, which `predict` will say.
        return None


def _outcomes(own: Sequence[Fit], fallbacks: Sequence[Fit], metric: Metric) -> list[Outcome]:
    """Give an outcome for each of a model's fits, unless they all diverged.

    A fit that diverged gets that of the worst on its fold's validation data, of `fallbacks` and the model's own.
    """

    def worst(fold: int) -> Outcome | None:
        others = [fit.outcome for fit in (*fallbacks, *own) if fit.outcome and fit.fold == fold]
        return max(others, key=lambda each: metric.loss(each.validation[metric.key]), default=None)

    if not any(fit.outcome for fit in own):
        return []
    return [outcome for fit in own if (outcome := fit.outcome or worst(fit.fold))]


def _describe(fits: Sequence[Fit], outcomes: Sequence[Outcome]) -> dict[str, Any]:
    model: dict[str, Any] = {
        "kind": fits[0].kind,
        "test": _means([outcome.test for outcome in outcomes]),
        "validation": _means([outcome.validation for outcome in outcomes]),
        "fits": len(fits),
        "diverged": sum(fit.outcome is None for fit in fits),
        "seconds": _mean(fit.seconds for fit in fits),
    }
    if fits[0].weights:
        model["weights"] = fits[0].weights
    if fits[0].kind == "cell":
        model |= {"hidden": fits[0].hidden, "epochs": _mean(len(fit.history.epochs) for fit in fits)}
    return model


def _means(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for each in scores for key in each)
    return {key: _mean(each.get(key, math.nan) for each in scores) for key in keys}


def _mean(values: Iterable[float]) -> float:
    """Of the values that are defined."""
    defined = [value for value in values if not math.isnan(value)]
    return statistics.fmean(defined) if defined else math.nan


def _contender(first: Fit, outcomes: Sequence[Outcome], model: dict[str, Any], metric: Metric) -> Contender:
    return Contender(
        name=first.name,
        kind=model["kind"],
        validation=model["validation"].get(metric.key, math.nan),
        scores=[outcome.score for outcome in outcomes if outcome.score],
        test=model["test"],
        weights=model.get("weights", 0),
        epochs=model.get("epochs", 0),
        diverged=model["diverged"],
        seeded=first.seed is not None,
    )


def _history(results: Results[Any]) -> pd.DataFrame:
    rows = [
        (name, fit is shown, e.epoch, e.epoch == fit.history.best_epoch, e.training_loss, e.validation_loss)
        for name in results.cells
        for shown in [results.typical(name)]
        for fit in results.of(name)
        for e in fit.history.epochs
    ]
    return pd.DataFrame(rows, columns=["model", "typical", "epoch", "kept", "train", "stopping"])
