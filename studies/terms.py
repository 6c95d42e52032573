"""On generated terms: BPTS against LRAAM, batch against online, and tree against DAG.

Test terms are not among the training terms. BPTS and LRAAM have the same encoder and budget.

    python studies/terms.py
"""

import tempfile
import time
from statistics import median

import pandas as pd
import torch
from plotting import BASELINE, OTHERS, panels, study_parser
from terms_data import QUESTIONS, cases

import backthrough as bt

UNITS = 32
MODES = {  # epochs, and the peak learning rate, which was chosen on validation data
    "mini-batch": (40, 2e-2),
    "batch": (400, 3e-2),
    "online": (6, 3e-3),
}
SIZES = (1, 10, 100, 1000, 10_000)


def compare(terms: pd.DataFrame, mode: str, cells: str, seeds: int) -> dict:
    epochs, rate = MODES[mode]
    budget = {"epochs": epochs, "patience": epochs, "learning_rate": rate, "seeds": seeds}
    model = {"cells": cells, "hidden": UNITS, "embedding": 8, "dropout": 0, "refit": False}
    with tempfile.TemporaryDirectory() as folder:
        run = bt.compare_trees(
            terms, term="term", label="label", mode=mode, **budget, **model, out=folder, quiet=True
        )
        return run.results["models"]


def accuracies(count: int, seeds: int) -> pd.DataFrame:
    columns = {}
    for question in QUESTIONS:
        terms = cases(question, count)
        models = compare(terms, "mini-batch", "rnn,lraam,lstm", seeds)
        rows = {
            "Bag of symbols": models["bag"],
            "LRAAM": models["lraam"],
            "BPTS": models["rnn"],
            **{f"BPTS, {mode}": compare(terms, mode, "rnn", seeds)["rnn"] for mode in ("batch", "online")},
            "BPTS, Tree-LSTM": models["lstm"],
        }
        columns[question] = {name: model["test"]["accuracy"] for name, model in rows.items()}
    return pd.DataFrame(columns)


def milliseconds(forest: bt.structure.Forest, parts: list[bt.structure.Forest]) -> float:
    """Processor time for the gradient of the folding encoder over all parts."""
    layer, x = bt.structure.Recursive("rnn", len(forest.vocabulary), UNITS), torch.eye(len(forest.vocabulary))

    def once() -> float:
        start = time.thread_time()
        for part in parts:
            layer(part, x[part.symbols]).sum().backward()
        return 1e3 * (time.thread_time() - start)

    return median(once() for _ in range(5))


def costs() -> pd.DataFrame:
    terms = bt.structure.from_terms(cases("f(a,b) occurs", max(SIZES))["term"])
    rows = {}
    for size in SIZES:
        dag = terms[:size]
        rows[size] = {
            "sharing": dag.sharing,
            "A term at a time": milliseconds(dag, list(dag)),
            "All, as trees": milliseconds(dag, [dag.expanded()]),
            "All, as one DAG": milliseconds(dag, [dag]),
        }
    return pd.DataFrame(rows).T


def main() -> None:
    parser = study_parser(__doc__, "terms.png")
    parser.add_argument("--terms", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cost = costs()
    print(cost.round(2), flush=True)
    accuracy = accuracies(options.terms, options.seeds)
    print(accuracy.round(3))

    with panels(options.figure, 2, width_ratios=[3, 2]) as (left, right):
        shown = accuracy.loc[["Bag of symbols", "LRAAM", "BPTS"]].T
        shown.plot.bar(ax=left, rot=0, color=[BASELINE, OTHERS[1], OTHERS[0]], width=0.75)
        left.axhline(0.5, color="black", lw=0.6, ls=":")
        left.set(title="Terms not seen in training", ylabel="Accuracy", ylim=(0, 1.15), yticks=[0, 0.5, 1])
        left.legend(ncols=3, loc="upper center")
        cost.drop(columns="sharing").plot(ax=right, loglog=True, color=[BASELINE, *OTHERS[2:]], marker=".")
        right.set(title="The cost of one gradient", xlabel="Terms", ylabel="Milliseconds")


if __name__ == "__main__":
    main()
