"""A model's totals can be counted in three ways, and these functions set each beside the given totals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backthrough.tasks.shared.classification import macro, ratio
from backthrough.tasks.text.agreement import icc, icc_beyond_size, totals
from backthrough.tasks.text.coded import Coded, array
from backthrough.tasks.text.scales import Scale

CODES, MATCHED, PROBABILITIES = "codes", "codes at matched prevalence", "summed probabilities"


def counts(coded: Coded, model: str, way: str) -> list[np.ndarray]:
    """Give what each test text adds to each category's total, for each seed."""
    if way == PROBABILITIES:
        return coded.probabilities(model)
    return coded.decisions[model] if way == CODES else coded.joined(model, "matched")


def agreement(coded: Coded, model: str, way: str, scales: Sequence[Scale]) -> pd.DataFrame:
    """Compare a model's totals with the given ones, on each scale. The figures are means over seeds."""
    truth, known, groups, seeds = coded.truth, coded.known, coded.groups, counts(coded, model, way)
    rows = []
    for scale in scales:
        human, given, found = scale.score(truth), scale.is_known(known), []
        for each in seeds:
            points = np.column_stack([human, scale.score(each)])
            summed = totals(points, given, groups)
            found.append((*summed.sum(0), *icc(summed), icc_beyond_size(points, given, groups)))
        rows.append((scale.name, model, way, *map(macro, np.array(found).T)))
    table = pd.DataFrame(
        rows, columns=["scale", "model", "way", "given", "counted", "icc", "low", "high", "beyond_size"]
    )
    return table.assign(ratio=ratio(table["counted"].to_numpy(), table["given"].to_numpy()))


def recommended(coded: Coded) -> str:
    """Choose the chosen model's way to count by its agreement on validation data, where the test has no say."""
    codes, probabilities = np.array(
        [array(fit, "agreement") for fit in coded.results.of(coded.results.best)]
    ).T
    return CODES if macro(codes) > macro(probabilities) else PROBABILITIES
