"""This section says in which categories the chosen model can stand in for a human coder."""

import numpy as np

from backthrough.figures import Section, Table
from backthrough.tasks.text.usability import FEWEST_CODES, FEWEST_GROUPS, ICC, KAPPA, TABLE, Usability

_HEADINGS = {
    "category": "Category",
    "use": "Usable for",
    "given": "Given codes",
    "ratio": "Model's codes ÷ given",
    "kappa": "Kappa",
    "kappa_with_raters": "Kappa with one rater",
    "raters_kappa": "Raters' kappa",
    "alpha": "Raters' alpha",
    "icc": "ICC",
    "beyond_size": "ICC beyond size",
    "raters_icc": "Raters' ICC beyond size",
}


def usable_section(usability: Usability) -> Section:
    table = usability.table.sort_values("kappa", ascending=False, kind="stable")
    texts, totals = table["for_texts"], table["for_totals"]
    table["use"] = np.select(
        [texts & totals, texts, totals], ["texts and totals", "texts", "totals"], "nothing"
    )
    rule = (
        f"Cohen's kappa is agreement on single texts beyond chance: 1 is perfect and 0 is none. A category counts as "
        f"usable for texts from a kappa of {KAPPA}, if at least {FEWEST_CODES} test texts have it."
    )
    if usability.grouped:
        rule += (
            f" It counts as usable for totals, from {usability.way}, if their intraclass correlation (ICC) beyond "
            f"the groups' sizes is {ICC} or more over at least {FEWEST_GROUPS} groups."
        )
    paragraphs = [f"{rule} These levels are conventions, and your field may ask for more."]
    if "alpha" in table:
        paragraphs.append(
            "The raters' kappa is with each other, on the test texts that two or more of them coded, and the model's "
            "kappa with one rater is on the same texts. Krippendorff's alpha is over all their codings."
        )
    figure = Table(
        name=TABLE,
        title=f"{usability.model} as a coder",
        note="The figures are from the test texts of all folds together, and are means over seeds.",
        data=table[[key for key in _HEADINGS if key in table]].rename(columns=_HEADINGS),
        digits=2,
    )
    return Section(title="Is it usable?", paragraphs=paragraphs, figures=[figure])
