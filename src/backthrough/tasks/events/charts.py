"""The report draws these charts for logs and for frames."""

import numpy as np
import pandas as pd

from backthrough.figures import Lines
from backthrough.tasks import Results
from backthrough.tasks.events.predictor import Predictor
from backthrough.tasks.events.steps import Histories
from backthrough.wording import counted


def convergence(results: Results[Predictor], score: str) -> list[Lines]:
    epochs = pd.DataFrame(
        [
            (cell, epoch.updates, epoch.seconds, epoch.validation_loss)
            for cell in results.cells
            for epoch in results.typical(cell).history.epochs
        ],
        columns=["model", "updates", "seconds", "nll"],
    )
    if epochs.empty:
        return []
    views = [
        ("updates", "By update", "Updates", "The curve that is lowest learns most from each batch."),
        (
            "seconds",
            "By wall clock",
            "Training time (s)",
            "The curve that is lowest learns most in a given time.",
        ),
    ]
    return [
        Lines(
            name=f"convergence-{column}",
            title=title,
            note=f"{note} The fits are those of the learning curves.",
            data=epochs[["model", column, "nll"]],
            x=column,
            y="nll",
            by="model",
            x_title=axis,
            y_title=f"Stopping loss: {score}",
        )
        for column, title, axis, note in views
    ]


def by_position(results: Results[Predictor], test: Histories, score: str, noun: str, step: str) -> Lines:
    """`noun` names a sequence, and `step` one of its steps."""
    start = 2 ** np.log2(test.position + 1).astype(int)  # These are steps 1, 2 to 3, 4 to 7 and so on.
    means = pd.concat(
        pd.DataFrame({step: start, "nll": fit.outcome.arrays["nll"]})
        .groupby(step)
        .mean()
        .assign(model=fit.name)
        for fit in results.fits
        if fit.outcome
    )
    return Lines(
        name="nll-by-position",
        title=f"Error by position in the {noun}",
        note=f"Each point covers the {step}s up to the next. A cell that gains on the baselines as a {noun} "
        f"goes on is using what came before. A point pools its test {step}s and the seeds, and the last has "
        f"{counted(int((start == start.max()).sum()), step)}.",
        data=means.reset_index().groupby(["model", step], sort=False, as_index=False).mean(),
        x=step,
        y="nll",
        by="model",
        log_x=True,
        x_title=step.capitalize(),
        y_title=f"Test {score}",
    )
