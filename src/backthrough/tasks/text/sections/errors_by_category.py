"""These figures show where the model that is handed over goes wrong, category by category."""

import textwrap

import numpy as np
import pandas as pd
from scipy import special

from backthrough.figures import Table
from backthrough.stats.wording import listed
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.classification import outcomes, rates
from backthrough.tasks.text.coded import Coded, array, first_seed
from backthrough.wording import Sentence, counted, quoted

WORST = 3
_TABLE = "errors-by-category"
_LONGEST_TEXT = 300
_MOST_EXAMPLES = 48  # Within this many, each category shows two errors of a kind and not one.
_MOST_UNFOLDED = 16


def error_counts(coded: Coded) -> pd.DataFrame:
    """Count the chosen model's errors in each category, the lowest F1 first."""
    counts = outcomes(coded.truth, coded.decisions[coded.results.best][0], coded.known).sum(0)
    (found, alarms, missed, _), scores = counts, rates(counts)
    table = pd.DataFrame(
        {
            "Category": coded.corpus.categories,
            "F1": np.where(found + missed > 0, scores["f1"], np.nan),
            "Given codes": found + missed,
            "Found": found,
            "Missed": missed,
            "False alarms": alarms,
            "Sensitivity": scores["sensitivity"],
            "Specificity": scores["specificity"],
            **_thresholds(coded),
            "Precision": scores["precision"],
        }
    )
    return table.sort_values(["F1", "Given codes"], ascending=[True, False], kind="stable")


def _thresholds(coded: Coded) -> dict[str, Floats | float]:
    """Give each category's threshold as a probability. Where a text gets its likeliest class, there is none."""
    if not isinstance(coded.rule.threshold, str):
        return {"Threshold": coded.rule.threshold}
    logits = [array(fit, "thresholds") for fit in coded.seeds[coded.results.best][0]]
    return {} if coded.rule.choice == "one" else {"Threshold": special.expit(logits).mean(0)}


def worst_categories(coded: Coded) -> list[str]:
    """Name the weakest categories, if they are weaker than some other."""
    if coded.results.best not in coded.seeds:
        return []
    table = error_counts(coded).dropna(subset="F1")
    worst = table[table["F1"] < table["F1"].max()].head(min(WORST, len(table) // 2))
    named = [
        f"{quoted(row['Category'])} (F1 {row['F1']:.2f} on {counted(row['Given codes'], 'given code')})"
        for row in worst.to_dict("records")
    ]
    return [Sentence(f"{coded.results.best} does worst on {listed(named)}.", _TABLE)] if named else []


def error_tables(coded: Coded) -> list[Table]:
    best = coded.results.best
    if best not in coded.seeds:
        return []
    counts = error_counts(coded)
    pooled = (
        " of all folds together, and any threshold is the mean of the folds' own"
        if len(coded.tests) > 1
        else ""
    )
    table = Table(
        name=_TABLE,
        title=f"Misses and false alarms of {best}, the worst category first",
        note=f"This is the model that is handed over{first_seed(coded)}. The counts are of the "
        f"{counted(len(coded.rows), 'test text')}{pooled}.",
        data=counts,
        digits=2,
    )
    if (examples := _examples(coded, counts.index.tolist())).empty:
        return [table]
    shown = Table(
        name="error-examples",
        title=f"The surest errors of {best} in each category",
        note="A miss has the code and a low probability, and a false alarm lacks it and has a high one. Check the "
        "given codes too: the error may be theirs.",
        data=examples,
        digits=2,
        folded=len(examples) > _MOST_UNFOLDED,
    )
    return [table, shown]


def _examples(coded: Coded, order: list[int]) -> pd.DataFrame:
    corpus, best, truth = coded.corpus, coded.results.best, coded.truth
    wrong, chances = (coded.decisions[best][0] != truth) & coded.known, coded.probabilities(best)[0]
    each, rows = 2 if 4 * len(order) <= _MOST_EXAMPLES else 1, []
    for category in order:
        for kind, given, sign in (("miss", True, 1), ("false alarm", False, -1)):
            errors = np.flatnonzero(wrong[:, category] & (truth[:, category] == given))
            for at in errors[np.argsort(sign * chances[errors, category], kind="stable")[:each]]:
                whole = corpus.texts[coded.rows[at]]
                text = textwrap.shorten(whole, _LONGEST_TEXT, placeholder=" …")
                if text == "…":  # A script without spaces has no word to cut at.
                    text = whole[:_LONGEST_TEXT] + "…"
                codes = ", ".join(np.array(corpus.categories)[truth[at]]) or "nothing"
                rows.append((corpus.categories[category], kind, float(chances[at, category]), text, codes))
    return pd.DataFrame(rows, columns=["Category", "Error", "Probability", "Text", "Coded as"])
