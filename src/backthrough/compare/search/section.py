"""The report shows a search's winners, what its budget bought, and which settings mattered."""

import math

import numpy as np
import pandas as pd

from backthrough.compare.search.effects import (
    Effect,
    effects,
    expected_best,
    full_length_losses,
    round_losses,
)
from backthrough.compare.search.halving import DEFAULTS
from backthrough.compare.search.outcome import Search
from backthrough.compare.search.space import LABELS
from backthrough.figures import Bars, Figure, Lines, Points, Section, Table
from backthrough.runs.search import TrialRecord
from backthrough.stats.paired import ALPHA
from backthrough.stats.scores import Floats
from backthrough.stats.wording import listed
from backthrough.wording import counted

_MOST_ROWS_SHOWN = 400


def search_section(search: Search) -> Section:
    found = {
        cell: effects(search.space.candidates[cell], _first_round(search, cell)) for cell in search.cells
    }
    varied = listed([LABELS[name] for name in search.space.names])
    direction = "higher" if search.metric.higher_is_better else "lower"
    introduction = (
        f"{'Each cell tried the same' if search.cells[1:] else 'The cell tried'} "
        f"{counted(len(search.space.points), 'setting')} of the {varied}. Every score in this section is the "
        f"validation {search.metric.label} of a single fit, and {direction} is better. A winner's score here is "
        "flattered by having been chosen, so the verdict rests on fresh fits and on test data."
    )
    figures = [_winners(search), _budget(search), _importance(search, found), _rates(search), _trials(search)]
    return Section(
        title="The search for settings",
        paragraphs=[introduction],
        items=_what_mattered(search, found),
        figures=[each for each in figures if each is not None and len(each.data)],
    )


def _what_mattered(search: Search, found: dict[str, dict[str, Effect] | None]) -> list[str]:
    sentences = []
    for cell, tested in found.items():
        if tested is not None:
            names = sorted(
                (name for name in tested if tested[name].p < ALPHA), key=lambda n: -tested[n].share
            )
            subject = listed([f"the {LABELS[name]}" for name in names]) if names else "no setting"
            sentences.append(f"For {cell}, {subject} detectably changed the score{_after(search)}.")
    if untested := [cell for cell, tested in found.items() if tested is None]:
        sentences.append(f"There were too few trials to tell which settings mattered for {listed(untested)}.")
    return sentences


def _winners(search: Search) -> Figure:
    rows = []
    for cell in search.cells:
        for fold in search.folds:
            best = search.winner(cell, fold)
            usual = next(
                r for r in search.trials[cell, fold] if (r.round, r.number) == (best.round, DEFAULTS)
            )
            scores = {"winner": _score(best), "defaults": _score(usual)}
            rows.append(_row(search, best) | {f"{_heading(search)}, {k}": v for k, v in scores.items()})
    return Table(
        name="search-winners",
        title="The settings that won",
        note="The winner and the defaults both had a whole training, with one seed.",
        data=pd.DataFrame(rows),
        folded=len(search.folds) > 3,
    )


def _budget(search: Search) -> Figure:
    rows = []
    for cell in search.cells:
        folds = [
            full_length_losses(search.trials[cell, f], search.rounds, search.metric) for f in search.folds
        ]
        if curves := [expected_best(losses) for losses in folds if not np.isnan(losses).any()]:
            rows += [(cell, n, search.metric.loss(loss)) for n, loss in enumerate(np.mean(curves, axis=0), 1)]
    note = "A line gives the mean best score of so many settings, drawn from those tried"
    note += ", and averaged over the folds." if search.folds[1:] else "."
    if search.rounds[1:]:
        note += (
            " Only its right end was measured: a setting that was stopped early is credited with the gain of "
            "those that went on."
        )
    return Lines(
        name="search-budget",
        title="The best score to expect from a budget",
        note=f"{note} Where a line is flat, more trials bought little.",
        data=pd.DataFrame(rows, columns=["model", "settings", "score"]),
        x="settings",
        y="score",
        by="model",
        x_title="Settings tried",
        y_title=_heading(search),
    )


def _importance(search: Search, found: dict[str, dict[str, Effect] | None]) -> Figure:
    rows = [
        (cell, LABELS[name].capitalize(), 100 * effect.share, effect.p)
        for cell, tested in found.items()
        for name, effect in (tested or {}).items()
    ]
    note = (
        f"A bar is the share of the spread in the settings' ranks{_after(search)} that one setting explains."
    )
    if search.rounds[1:]:
        note += " So short a training says little about dropout and weight decay, which help late."
    return Bars(
        name="search-effects",
        title="Which settings mattered",
        note=note,
        data=pd.DataFrame(rows, columns=["model", "setting", "share", "p"]),
        x="setting",
        y="share",
        by="model",
        y_title="Spread explained (%)",
    )


def _rates(search: Search) -> Figure | None:
    if "learning_rate" not in search.space.names:
        return None
    rows = [
        (cell, values["learning_rate"], search.metric.loss(loss), f"setting {number + 1}")
        for cell, candidates in search.space.candidates.items()
        for number, (values, loss) in enumerate(
            zip(candidates, _first_round(search, cell).mean(0), strict=True)
        )
        if not math.isnan(loss)
    ]
    return Points(
        name="search-rates",
        title=f"The score by learning rate{_after(search)}",
        note=f"A dot is a setting that did not diverge{', averaged over the folds' if search.folds[1:] else ''}.",
        data=pd.DataFrame(rows, columns=["model", "learning_rate", "score", "setting"]),
        x="learning_rate",
        y="score",
        by="model",
        label="setting",
        log_x=True,
        x_title="Peak learning rate",
        y_title=_heading(search),
        folded=True,
    )


def _trials(search: Search) -> Figure:
    rows = [
        _row(search, record)
        | {
            "Training": f"{search.rounds[record.round].share:.0%}",
            "Updates": record.updates,
            _heading(search): _score(record),
        }
        for records in search.trials.values()
        for record in sorted(records, key=lambda record: (-record.round, record.number))
    ]
    return Table(
        name="search-trials",
        title="Every trial",
        note="Setting 1 is the defaults. A trial with no score diverged.",
        data=pd.DataFrame(rows),
        folded=True,
        file_only=len(rows) > _MOST_ROWS_SHOWN,
    )


def _row(search: Search, record: TrialRecord) -> dict[str, object]:
    row: dict[str, object] = {"Cell": record.cell}
    if search.folds[1:]:
        row["Fold"] = str(record.fold + 1) if record.fold < search.task.folds else "final model"
    row["Setting"] = record.number + 1
    for name, value in search.space.candidates[record.cell][record.number].items():
        row["Units" if name == "hidden" else LABELS[name].capitalize()] = value
    return row


def _first_round(search: Search, cell: str) -> Floats:
    """Give (folds, settings) from the one round in which all settings had the same training."""
    count = len(search.space.points)
    return np.stack(
        [round_losses(search.trials[cell, fold], 0, count, search.metric) for fold in search.folds]
    )


def _after(search: Search) -> str:
    return f" after {search.rounds[0].share:.0%} of the training" if search.rounds[1:] else ""


def _heading(search: Search) -> str:
    return f"Validation {search.metric.heading}"


def _score(record: TrialRecord) -> float:
    return math.nan if record.score is None else record.score
