"""Count the files of random codes on which the verdict detects no gain.

    python benchmarks/text_chance.py data/text/values.csv.gz

Each file has 300 real texts. In turn they get several categories, one class, several categories with a taste of each
person's own, and several categories with every row doubled.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import backthrough as bt

TEXTS = 300
KINDS = ("categories", "classes", "persons", "doubled")
SHARES = np.array([0.5, 0.3, 0.15, 0.05])


def random_file(texts: pd.Series, kind: str, seed: int) -> tuple[pd.DataFrame, dict[str, str]]:
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"text": rng.choice(texts, TEXTS, replace=False)})
    if kind == "classes":
        return frame.assign(topic=rng.choice([*"abcd"], TEXTS, p=SHARES)), {"labels": "topic"}
    person = np.arange(TEXTS) // 6
    taste = rng.uniform(0.3, 1.7, (TEXTS, len(SHARES)))[person] if kind == "persons" else 1
    frame[[*"abcd"]] = rng.random((TEXTS, len(SHARES))) < SHARES * taste
    if kind == "persons":
        return frame.assign(person=person), {"group": "person"}
    return pd.concat([frame] * (2 if kind == "doubled" else 1)), {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--files", type=int, default=40)
    arguments = parser.parse_args()
    texts, rows = pd.read_csv(arguments.data)["Premise"], []
    small = {
        "text": "text",
        "cells": "gru",
        "hidden": 16,
        "batch_size": 16,
        "seeds": 1,
        "folds": 3,
        "quiet": True,
    }
    for seed in range(arguments.files):
        kind = KINDS[seed % len(KINDS)]
        frame, options = random_file(texts, kind, seed)
        with tempfile.TemporaryDirectory() as folder:
            run = bt.compare_text(frame, **small, **options, out=folder)
        rows.append((kind, run.results["learned"] is False, run.scores.loc["gru", "auroc"]))
        print(seed, *rows[-1], flush=True)
    table = pd.DataFrame(rows, columns=["kind", "said so", "auroc"])
    print(table.groupby("kind").agg({"said so": "sum", "auroc": "mean"}).round(3).to_string())
    print(f"The verdict detected no gain in {table['said so'].sum()} of {len(table)}.")


if __name__ == "__main__":
    main()
