"""A made-up job that needs a long memory: the adding problem, with both of its marks near the start."""

import numpy as np
import pandas as pd

SEQUENCES, STEPS, EARLY = 1500, 100, 20
STORY = (
    f"Each of {SEQUENCES:,} made-up sequences has {STEPS} random readings. Two of its first {EARLY} are marked, and "
    "the job is to give their sum after the last step. The plain RNN tries first."
)
# A cell reads forwards and answers from its last state, so only its memory can carry the marked readings there.
OPTIONS = {
    "id": "sequence",
    "target": "sum",
    "split_column": "part",
    "pooling": "last",
    "bidirectional": False,
    "cells": "rnn",
    "hidden": 24,
    "dropout": 0.0,
    "seeds": 1,
    "refit": False,
}


def table() -> pd.DataFrame:
    """Give a row for each step. `noise` has no bearing on the sum."""
    rng, every = np.random.default_rng(0), np.arange(SEQUENCES)
    readings, noise = rng.random((2, SEQUENCES, STEPS)).round(2)
    marked = np.zeros((SEQUENCES, STEPS), int)
    for first in 0, EARLY // 2:
        marked[every, first + rng.integers(EARLY // 2, size=SEQUENCES)] = 1
    steps = {"reading": readings, "marked": marked, "noise": noise}
    whole = {
        "sequence": every,
        "part": np.resize(["train", "train", "train", "validation", "test"], SEQUENCES),
        "sum": (readings * marked).sum(1).round(2),
    }
    return pd.DataFrame(
        {name: each.repeat(STEPS) for name, each in whole.items()}
        | {name: each.ravel() for name, each in steps.items()}
    )
