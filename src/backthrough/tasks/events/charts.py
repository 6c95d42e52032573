"""The report's charts for event sequences."""

import numpy as np
import pandas as pd
import torch

from backthrough.figures import Heatmap, Lines, Section
from backthrough.tasks import Results
from backthrough.tasks.events.fold import EventsFold
from backthrough.tasks.events.models import Network, frame_model
from backthrough.wording import counted

_NLL = "NLL (nats a frame)"
_SHOWN_FRAMES = 64
_SHOWN_EVENTS = 24


def sections(results: Results[Network], split: EventsFold) -> list[Section]:
    return [
        Section(title="Convergence", figures=_convergence(results)),
        Section(title="Predictions", figures=[_roll(results, split), _by_position(results, split)]),
    ]


def _convergence(results: Results[Network]) -> list[Lines]:
    epochs = pd.DataFrame(
        [
            (fit.name, epoch.epoch, epoch.updates, epoch.seconds, epoch.validation_loss)
            for fit in results.fits
            for epoch in fit.history.epochs
        ],
        columns=["model", "epoch", "updates", "seconds", "nll"],
    )
    if epochs.empty:
        return []
    means = epochs.groupby(["model", "epoch"], sort=False, as_index=False).mean()
    means["seconds"] = means.groupby("model")["seconds"].cummax()  # the slowest fit may have stopped early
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
            note=f"{note} Lines are means over seeds.",
            data=means[["model", column, "nll"]],
            x=column,
            y="nll",
            by="model",
            x_title=axis,
            y_title=f"Validation {_NLL}",
        )
        for column, title, axis, note in views
    ]


def _roll(results: Results[Network], split: EventsFold) -> Heatmap:
    model = frame_model(results.load(results.best))
    inputs, targets = (split.test.dense(rows[:, :_SHOWN_FRAMES]) for rows in split.test.rows(np.array([0])))
    with torch.no_grad():
        rolls = {"What happened": targets[0], f"What {results.best} expected": model(inputs)[0].sigmoid()}
    shown = sum(roll.sum(0) for roll in rolls.values())
    columns = sorted(np.argsort(-np.asarray(shown), kind="stable")[:_SHOWN_EVENTS], reverse=True)
    names = [*split.preparation.events, "(any other)"]
    return Heatmap(
        name="roll",
        title="The start of the first test piece",
        note="Each frame is predicted from those before it. Where the two pictures match, the model saw it "
        "coming; where the second lags a frame behind, it only repeats. The likeliest events are shown.",
        data=pd.DataFrame(
            [
                (panel, frame + 1, names[column], chance)
                for panel, roll in rolls.items()
                for column in columns
                for frame, chance in enumerate(roll[:, column].tolist())
            ],
            columns=["panel", "frame", "event", "probability"],
        ),
        x="frame",
        y="event",
        value="probability",
        panel="panel",
        x_title="Frame",
        y_title="Event",
        value_title="Probability",
    )


def _by_position(results: Results[Network], split: EventsFold) -> Lines:
    start = 2 ** np.log2(split.test.position + 1).astype(int)  # frames 1, 2 to 3, 4 to 7 and so on
    frames = pd.concat(
        pd.DataFrame({"model": fit.name, "frame": start, "nll": fit.outcome.arrays["nll"]})
        for fit in results.fits
        if fit.outcome
    )
    return Lines(
        name="nll-by-position",
        title="Error by position in the piece",
        note="Each point covers the frames up to the next. A cell that gains on the baselines as a piece "
        "goes on is using what came before. A point pools its test frames and the seeds, and the last has "
        f"{counted(int((start == start.max()).sum()), 'frame')}.",
        data=frames.groupby(["model", "frame"], sort=False, as_index=False).mean(),
        x="frame",
        y="nll",
        by="model",
        log_x=True,
        x_title="Frame",
        y_title=f"Test {_NLL}",
    )
