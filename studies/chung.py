"""Chung et al.'s comparison of the plain cell, the LSTM and the GRU on four sets of polyphonic music.

    python studies/chung.py FOLDER

FOLDER holds jsb_chorales, nottingham, musedata and piano_midi as NAME.json.gz: the piano rolls and splits of
Boulanger-Lewandowski et al. (2012), as czhuang/JSB-Chorales-dataset and locuslab/TCN on GitHub keep them.
"""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from plotting import COLOURS, panels, study_parser

import backthrough as bt

# The two small sets have few updates in a pass and overfit; the two large ones do neither.
SETS = {
    "jsb_chorales": {"epochs": 30, "dropout": 0.2},
    "nottingham": {"epochs": 10, "dropout": 0},
    "musedata": {"epochs": 10, "dropout": 0},
    "piano_midi": {"epochs": 20, "dropout": 0.2},
}
CELLS = ("rnn", "peephole", "gru-cho")
WEIGHTS = 20_000


def draw(axis: Axes, name: str, curves: pd.DataFrame) -> None:
    for cell in CELLS:
        curve = curves[curves["model"] == cell]
        axis.plot(curve["updates"], curve["nll"], color=COLOURS[cell], label=cell)
    lowest = curves["nll"].min()
    axis.set(title=name, xlabel="Updates", ylim=(lowest - 0.1, lowest + 1.5))


def main() -> None:
    parser = study_parser(__doc__, "chung.png")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/chung"))
    options = parser.parse_args()

    with panels(options.figure, len(SETS), height=2.6) as axes:
        for axis, (name, budget) in zip(axes, SETS.items(), strict=True):
            file, out = options.folder / f"{name}.json.gz", options.out / name
            run = bt.compare_events(
                file, cells=CELLS, weights=WEIGHTS, refit=False, out=out, quiet=True, **budget
            )
            print(name, run.scores["nll"].round(2).to_dict(), run.verdict, sep="\n  ", flush=True)
            draw(axis, name, pd.read_csv(run.path / "figures/convergence-updates.csv"))
        axes[0].set_ylabel("Validation NLL (nats a frame)")
        axes[0].legend()


if __name__ == "__main__":
    main()
