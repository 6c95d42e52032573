"""This section shows what more coding would bring, and which texts to code next."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from backthrough.figures import Figure, Lines, Section, Table
from backthrough.tables.lookup import unique_names
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.text.baselines import CHANCE, LINEAR
from backthrough.tasks.text.coded import Coded, array
from backthrough.tasks.text.division import wordings
from backthrough.tasks.text.sheet import doubts
from backthrough.tasks.text.tokens import are_written
from backthrough.wording import Sentence

SHOWN = 50
_CANDIDATES = 2000  # So many uncoded texts are read, evenly spread through the file.


def more_codes_section(coded: Coded, probabilities: Callable[[Sequence[str]], Floats]) -> Section:
    """Make the section. `probabilities` runs the model that is handed over."""
    curves = {
        name: np.mean([array(fit, "curve") for fit in coded.results.of(name)], axis=0)
        for name in LINEAR
        if name in coded.results.names
    }
    name = max(curves, key=lambda name: curves[name][-1, 1])
    (fewer, before), (more, after) = curves[name][-2:]
    outlook = "no more than that" if after > before else "little"
    paragraphs: list[str] = [
        Sentence(
            f"From {fewer:,.0f} training texts to {more:,.0f}, the test macro-F1 of {name} went from {before:.3f} to "
            f"{after:.3f}. The next doubling will probably bring {outlook}.",
            "coded-texts",
        )
    ]
    chance = np.mean([fit.outcome.test["macro_f1"] for fit in coded.results.of(CHANCE) if fit.outcome])
    rows = [(name, round(texts), score) for name, curve in curves.items() for texts, score in curve]
    figures: list[Figure] = [
        Lines(
            name="coded-texts",
            title="The score against the number of coded texts",
            note="The linear models were fitted again on fewer training texts, with the same terms, penalty and "
            "validation texts. Scores are means over folds, and the rule marks chance.",
            data=pd.DataFrame(rows, columns=["model", "texts", "macro_f1"]),
            x="texts",
            y="macro_f1",
            by="model",
            log_x=True,
            reference=float(chance),
            x_title="Training texts",
            y_title="Test macro-F1",
        )
    ]
    if (table := worth_coding(coded, probabilities)) is None:
        paragraphs.append(
            "For a list of texts worth coding next, add uncoded texts to the file with `NA` for their codes. "
            "Or sort what `predict` writes by its column `doubt`."
        )
    else:
        note = f"The categories take turns, the rarest first, to name the text that {coded.results.best} doubts most."
        figures.append(
            Table(name="code-next", title="Texts worth coding next", note=note, data=table, folded=True)
        )
    return Section(title="Would more coding help?", paragraphs=paragraphs, figures=figures)


def worth_coding(coded: Coded, probabilities: Callable[[Sequence[str]], Floats]) -> pd.DataFrame | None:
    """Choose among the uncoded texts, leaving out copies of each other and of coded ones."""
    corpus = coded.corpus
    texts = corpus.uncoded[corpus.columns["text"]].tolist()
    if not texts:
        return None
    _, firsts = np.unique(wordings([*corpus.texts, *texts]), return_index=True)
    rows = firsts[firsts >= len(corpus.texts)] - len(corpus.texts)
    rows = rows[are_written(texts)[rows]]
    if not len(rows):
        return None
    rows = rows[:: -(-len(rows) // _CANDIDATES)]
    chances = probabilities([texts[row] for row in rows])
    doubt, turns, chosen = doubts(chances), np.argsort(corpus.codes.sum(0), kind="stable"), []
    for category in np.resize(turns, min(SHOWN, len(rows))):
        at = doubt[:, category].argmax()
        chosen.append((rows[at], corpus.categories[category], round(float(chances[at, category]), 2)))
        doubt[at] = -1
    why = pd.DataFrame(chosen, columns=["row", "in doubt", "probability"])
    table = pd.concat([corpus.uncoded.iloc[why.pop("row")].reset_index(drop=True), why], axis=1)
    return table.set_axis(unique_names(table.columns, []), axis=1)
