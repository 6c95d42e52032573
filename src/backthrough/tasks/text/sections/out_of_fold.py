"""This section offers each text's codes from a model that never saw it."""

import numpy as np
import pandas as pd

from backthrough.figures import Section, Table
from backthrough.tables.lookup import unique_names
from backthrough.tasks.text.coded import Coded, first_seed
from backthrough.tasks.text.tokens import are_written


def out_of_fold_section(coded: Coded) -> Section | None:
    corpus, best = coded.corpus, coded.results.best
    if best not in coded.seeds:
        return None
    written, names = are_written(corpus.texts)[coded.rows, None], corpus.categories
    given = np.where(coded.known, np.where(coded.truth, "1", "0"), "NA")
    folds = np.repeat(np.arange(1, len(coded.tests) + 1), [*map(len, coded.tests)])
    parts = [
        corpus.places.iloc[coded.rows].reset_index(drop=True),
        pd.DataFrame({"fold": folds}),
        pd.DataFrame(given, columns=[f"{name} (given)" for name in names]),
        pd.DataFrame((coded.decisions[best][0] & written).astype(int), columns=names),
        pd.DataFrame(
            (coded.probabilities(best)[0] * written).round(4), columns=[f"p({name})" for name in names]
        ),
    ]
    table = pd.concat(parts, axis=1).iloc[np.argsort(coded.rows)]
    figure = Table(
        name="out-of-fold",
        title=f"Out-of-fold codes and probabilities of {best}",
        note=f"Each test text was coded by the fit that never saw it{first_seed(coded)}. Analyse these, and not what "
        "predict says of the training texts. The file holds the texts themselves.",
        data=table.set_axis(unique_names(table.columns, []), axis=1),
        file_only=True,
    )
    return Section(title="For your own analysis", figures=[figure])
