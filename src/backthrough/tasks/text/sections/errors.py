"""The best cell's most confident errors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from backthrough.figures import Passages, Section
from backthrough.tasks import Fit
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text.coded import Coded, array
from backthrough.tasks.text.mistakes import shown_words, surest


def errors_section(coded: Coded, rule: Rule) -> Section | None:
    corpus, cell = coded.corpus, coded.results.best_cell
    fits = coded.results.of(cell) if cell else []
    seed = coded.seeds[cell][0][0].seed if cell in coded.seeds else next((fit.seed for fit in fits), None)
    errors = [error for fit in fits if fit.seed == seed for error in _errors(coded, rule, fit)]
    if not errors:
        return None
    words = []
    for number, error in enumerate(surest(pd.DataFrame(errors)).to_dict("records"), 1):
        given = ", ".join(np.array(corpus.categories)[corpus.codes[error["row"]]]) or "nothing"
        heading = (
            f"{'Missed' if error['missed'] else 'False alarm'}: {corpus.categories[error['category']]}, with a "
            f"probability of {error['probability']:.3g}. Coded as {given}."
        )
        weighted = zip(shown_words(corpus.texts[error["row"]]), [*error["influence"], 0.0], strict=False)
        words += [(number, heading, word, float(weight)) for word, weight in weighted]
    figure = Passages(
        name="mistakes",
        title=f"The most confident errors of {cell}",
        note="Amber words spoke for the category and violet ones against it, as leaving each out shows. "
        "Check the given codes too: the error may be theirs.",
        data=pd.DataFrame(words, columns=["passage", "heading", "word", "weight"]),
    )
    best = coded.results.best
    whose = f"Words are weighed only for a cell. The errors of {best}, the model handed over, are under By category."
    return Section(title="Which words misled", paragraphs=[] if cell == best else [whose], figures=[figure])


def _errors(coded: Coded, rule: Rule, fit: Fit) -> Iterator[dict[str, Any]]:
    truth, logits = coded.truth_of(fit), array(fit, "test")
    for (row, category), influence in zip(array(fit, "mistakes"), array(fit, "influence"), strict=True):
        yield {
            "row": coded.tests[fit.fold][row],
            "category": category,
            "missed": truth[row, category],
            "logit": logits[row, category],
            "probability": rule.probabilities(logits[[row]])[0, category],
            "influence": influence,
        }
