"""Is the GRU more specific and the LSTM more sensitive, as Gruber and Jockisch (2020) found?

    python studies/text_hypotheses.py data/text/values_2000.csv.gz

Arguments from Touché23-ValueEval are coded through an encoder, and by a model like the paper's: 64 fixed pretrained
numbers a token, one direction, the last state, plain Adam without dropout, and batches of whole groups. As in the
paper, each group's sums are then dichotomised, which makes some categories common.
"""

from pathlib import Path

import pandas as pd
from plotting import OTHERS, panels, study_parser

import backthrough as bt

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
COLUMNS = {"text": "Premise", "group": "Conclusion"}
MODELS = {
    "encoder": {"encoder": MINILM},
    "like the paper's": {
        "cells": "gru,lstm",
        "vectors": MINILM,
        "freeze_vectors": True,
        "embedding": 64,
        "bidirectional": False,
        "pooling": "last",
        "batches": "group",
        "dropout": 0,
        "weight_decay": 0,
        "clip": 0,
        "epochs": 10,
    },
}
TABLES = {"hypotheses": "By text", "hypotheses-dichotomised": "By group, dichotomised"}
SCORES = [
    "accuracy,\nprevalence < 0.5",
    "specificity",
    "sensitivity",
    "sensitivity at\nequal specificity",
    "accuracy,\nprevalence > 0.5",
]


def main() -> None:
    parser = study_parser(__doc__, "text-hypotheses.png")
    parser.add_argument("data", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/text_hypotheses"))
    arguments = parser.parse_args()
    common = {**COLUMNS, "folds": arguments.folds, "quiet": True}

    with panels(arguments.figure, len(TABLES), 3.0, sharey=True) as axes:
        for place, (label, options) in enumerate(MODELS.items()):
            run = bt.compare_text(arguments.data, **common, **options, out=arguments.out / label.split()[0])
            print(f"\n{label}", run.scores.round(3).to_string(), sep="\n")
            for axis, (name, title) in zip(axes, TABLES.items(), strict=True):
                table = pd.read_csv(run.path / f"figures/{name}.csv").rename(columns=str.lower)
                print(title, table.round(4).to_string(), sep="\n", flush=True)
                margins = table["difference"] - table["low"], table["high"] - table["difference"]
                rows = table.index + 0.3 * (place - 0.5)
                axis.errorbar(
                    table["difference"], rows, xerr=margins, fmt="o", ms=4, color=OTHERS[place], label=label
                )
                axis.axvline(0, color="black", linewidth=0.6)
                axis.set(title=title, xlabel="GRU less LSTM, at a threshold of 0.5")
        axes[0].set_yticks(range(len(SCORES)), SCORES)
        axes[0].invert_yaxis()
        axes[0].legend(loc="lower right")


if __name__ == "__main__":
    main()
