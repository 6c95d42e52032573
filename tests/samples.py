"""A little generated data for each task, and a comparison on it that takes a moment."""

import numpy as np
import pandas as pd

import backthrough as bt
from backthrough.settings import TASKS

KINDS = (*TASKS, "logs")  # The events task has another model for a log.
QUICK = {"cells": "gru,lstm", "seeds": 1, "epochs": 2, "hidden": 8, "threads": 1, "quiet": True}
OPTIONS = {
    "series": {"target": "level", "lookback": 6, "horizon": 2, "windows": 256},
    "text": {"text": "story", "group": "person", "stratum": "picture", "folds": 2, "embedding": 8},
    "trees": {"term": "term", "label": "label", "embedding": 8},
    "events": {},
    "logs": {"id": "ticket", "event": "activity", "embedding": 8},
    "sequences": {"id": "trial", "label": "kind", "group": "person", "split_column": "part"},
}


def series(rng, size):
    level = 10 + np.sin(np.arange(size + 1) / 4) + rng.normal(0, 0.1, size + 1)
    times = pd.date_range("2024-01-01", periods=size, freq="h")
    return pd.DataFrame({"time": times, "level": level[:-1], "rain": rng.random(size)}).round(
        {"level": 3, "rain": 3}
    )


def text(rng, size):
    stories = pd.Series(
        [" ".join(rng.choice(["win", "fail", "the", "a", "day", "work"], 5)) for _ in range(size)]
    )
    rows = np.arange(size)
    codes = {"hope": stories.str.contains("win") * 1, "fear": stories.str.contains("fail") * 1}
    return pd.DataFrame(
        {"story": stories, "picture": np.where(rows % 2, "B", "A"), "person": rows // 4, **codes}
    )


def trees(rng, size):
    def term(depth):
        return (
            f"f({term(depth - 1)},{term(depth - 1)})" if rng.random() < depth / 3 else rng.choice([*"abcde"])
        )

    terms = pd.Series([term(3) for _ in range(size)])
    return pd.DataFrame({"term": terms, "label": terms.str.contains("a") * 1})


def events(rng, size):
    return rng.integers(60, 64, (max(1, size // 5), 8, 2)).tolist()


def logs(rng, size):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(1, 500, size).cumsum(), unit="min")
    return pd.DataFrame(
        {"ticket": np.arange(size) // 5, "activity": rng.choice([*"abcd"], size), "time": times}
    )


def sequences(rng, size):
    """Sequences of 4 to 9 steps rise, fall or stay level in `x`. Each person made three, one of each kind."""
    lengths = rng.integers(4, 10, max(1, size // 3))
    trial, step = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([*map(np.arange, lengths)])
    frame = pd.DataFrame(
        {"trial": trial, "person": trial // 3, "kind": np.array(["fall", "level", "rise"])[trial % 3]}
    )
    frame["part"] = np.where(trial // 3 % 3 == 2, "test", "train")
    frame["x"] = ((trial % 3 - 1) * step / 3 + rng.normal(0, 0.5, len(step))).round(3)
    frame["y"] = np.where(rng.random(len(step)) < 0.1, np.nan, rng.normal(size=len(step)).round(3))
    return frame


def other_trees(folder):
    """Options under which the trees' sample is a regression over folds, with pretrained vectors."""
    (folder / "vectors.txt").write_text("a 1 0 2\nb 0 1 1\nf 1 1 0\nz 2 1 1\n")
    return {"kind": "numbers", "folds": 2, "vectors": folder / "vectors.txt", "embedding": None}


def sample(task, size=160, seed=0):
    return globals()[task](np.random.default_rng(seed), size)


def task_of(kind):
    return "events" if kind == "logs" else kind


def kind_of(run):
    return "logs" if run.settings.get("event") else run.results["task"]


def compare_sample(task, out, **options):
    return getattr(bt, f"compare_{task_of(task)}")(sample(task), **QUICK | OPTIONS[task] | options, out=out)
