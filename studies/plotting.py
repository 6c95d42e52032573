"""What the studies share: a command line that names a figure, and that figure's look."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

# The report's colours, which are safe for colour-blind readers.
COLOURS = {
    "rnn": "#e69f00",
    "lstm": "#0072b2",
    "gru": "#009e73",
    "peephole": "#56b4e9",
    "child-sum": "#56b4e9",
    "gru-cho": "#cc79a7",
    "mingru": "#88ccaa",
    "lru": "#997700",
    "slstm": "#6699cc",
    "mlstm": "#004488",
    "mamba": "#cc3311",
    "deltanet": "#994455",
    "blend": "#332288",
}
BASELINE = "#6b7280"
OTHERS = ("#364b9a", "#cc6677", "#999933", "#44aa99")  # for whatever is not a model

_STYLE = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False, "font.size": 9}


def study_parser(description: str, figure: str) -> argparse.ArgumentParser:
    """A parser whose `--figure` is by default the named file among the docs' figures."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--figure", type=Path, default=Path(__file__).parents[1] / "docs/figures" / figure)
    return parser


@contextmanager
def panels(path: Path, count: int, height: float = 3.0, **options: Any) -> Iterator[np.ndarray]:
    """A row of axes, which is saved to `path` at the end of the block."""
    with plt.rc_context(_STYLE):
        figure, axes = plt.subplots(1, count, figsize=(8.5, height), layout="constrained", **options)
        yield np.atleast_1d(axes)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
        plt.close(figure)
