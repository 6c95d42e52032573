"""The report: one page for every task, drawn from the figures stored in the run folder."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from backthrough.figures import Page, Section, load_page, save_page
from backthrough.figures.storage import read_csv
from backthrough.files import write_whole
from backthrough.report.page import render
from backthrough.report.scores import scores_section
from backthrough.report.training import training_section
from backthrough.stats import Metric, Subject, Verdict
from backthrough.wording import Sentence

__all__ = ["redraw", "write_report"]

FILE = "report.html"
HOW = "To try a flag, add it to the command that made this run, with a new folder after `--out`."


def write_report(
    folder: Path,
    *,
    title: str,
    subtitle: str,
    verdict: Verdict,
    subject: Subject,
    sentences: Sequence[str],
    metrics: Sequence[Metric],
    models: Mapping[str, Mapping[str, Any]],
    history: pd.DataFrame,
    loss_name: str = "loss",
    pooling: str = "",
    convergence: Sequence[str] = (),
    findings: Sequence[str] = (),
    advice: Sequence[str] = (),
    sections: Sequence[Section] = (),
    command: str = "",
    methods: str = "",
    footer: str = "",
) -> Path:
    """Store the page's data in `folder` and draw it.

    `sentences` word the verdict, and `models` is as in results.json. `history` has a row for each epoch of each
    fit, with the columns model, typical, epoch, kept, train and stopping, the last being what `loss_name` names.
    `pooling` says how one
    fit's score is taken over its test cases, and `convergence` how each cell's training ended.
    """
    every = [
        Section(
            title="What to change", paragraphs=[HOW] * any("`--" in each for each in advice), items=advice
        ),
        scores_section(verdict, subject.measure, metrics, models, pooling),
        training_section(history, loss_name, models, convergence),
        *sections,
    ]
    said = [*sentences, *findings, *(line for each in every for line in (*each.paragraphs, *each.items))]
    page = Page(
        title=title,
        subtitle=subtitle,
        verdict=sentences,
        findings=findings,
        sources={each: list(each.figures) for each in said if isinstance(each, Sentence) and each.figures},
        meanings=dict(subject.meanings),
        command=command,
        models={name: model["kind"] for name, model in models.items()},
        sections=[each for each in every if each.paragraphs or each.items or each.figures],
        methods=methods,
        footer=footer,
    )
    save_page(page, folder)
    return redraw(folder)


def redraw(folder: Path) -> Path:
    """Draw report.html from the stored figures alone."""
    path = folder / FILE
    write_whole({path: render(load_page(folder), partial(read_csv, folder)).encode()})
    return path
