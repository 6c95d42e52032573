"""Colours. A model keeps its own in every chart; all are safe for colour-blind readers."""

import itertools
from collections.abc import Iterable, Mapping

INK = "#1f2933"
MUTED = "#5f6b7a"
GRID = "#e9ecef"
OBSERVED = "observed"

# Okabe and Ito's set. peephole runs over time alone and child-sum over trees alone.
_FIXED = {
    OBSERVED: INK,
    "rnn": "#e69f00",
    "lstm": "#0072b2",
    "gru": "#009e73",
    "peephole": "#56b4e9",
    "child-sum": "#56b4e9",
    "gru-cho": "#cc79a7",
    # From Paul Tol's sets.
    "mingru": "#88ccaa",
    "lru": "#997700",
    "slstm": "#6699cc",
    "mlstm": "#004488",
    "mamba": "#cc3311",
    "deltanet": "#994455",
    "blend": "#332288",
    "boosted": "#7a4a21",
    "pretrained": "#882255",
    "ideal": "#c5cbd3",
}
_OWN_CELLS = ("#d55e00", "#882255", "#999933", "#aa4499")
BASELINES = ("#6b7280", "#a39482", "#8a9a5b", "#7d6b91", "#5b8a94", "#aeb6c1")
# From Paul Tol's sets, for whatever is not a model, such as gates or categories.
_OTHERS = ("#364b9a", "#cc6677", "#999933", "#882255", "#44aa99", "#997700", "#aa4499", "#666666")

SEQUENTIAL = ("#f4f7fa", "#c3d8e8", "#7fadd0", "#3f7cb0", "#17456f")
DIVERGING = ("#8c510a", "#d8b365", "#f5f5f5", "#9e9ac8", "#54278f")
FOR, AGAINST = "#f2b134", "#8f8bd0"  # behind words of positive and negative weight


def model_colours(kinds: Mapping[str, str]) -> dict[str, str]:
    """`kinds` maps each of a run's models to "cell", "baseline" or "blend"."""
    own_cells, baselines = itertools.cycle(_OWN_CELLS), itertools.cycle(BASELINES)
    return {
        name: _FIXED.get(name) or next(baselines if kind == "baseline" else own_cells)
        for name, kind in kinds.items()
    }


def series_colours(names: Iterable[str], models: Mapping[str, str]) -> dict[str, str]:
    known, others = _FIXED | dict(models), itertools.cycle(_OTHERS)
    return {name: known.get(name) or next(others) for name in names}


def rgb(colour: str) -> bytes:
    return bytes.fromhex(colour.removeprefix("#"))


def faded(colour: str, opacity: float) -> str:
    red, green, blue = rgb(colour)
    return f"rgba({red},{green},{blue},{opacity:.2f})"
