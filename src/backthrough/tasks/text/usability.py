"""This module judges whether the chosen model can stand in for a human coder, category by category."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.classification import macro, outcomes, rates
from backthrough.tasks.text import counting
from backthrough.tasks.text.agreement import krippendorff, measures, rater_agreement, rater_kappa
from backthrough.tasks.text.coded import Coded
from backthrough.wording import counted, listed, quoted

# These are conventions. Kappa above 0.6 is usually called substantial, and the paper accepts an ICC of 0.7.
KAPPA, ICC = 0.6, 0.7
FEWEST_CODES = 10  # A kappa from fewer is too unsure to pass.
FEWEST_GROUPS = 10


@dataclass(frozen=True)
class Usability:
    model: str
    way: str  # Totals should be counted in this way.
    table: pd.DataFrame  # It has a row for each category.
    grouped: bool
    learned: bool

    @classmethod
    def of(cls, coded: Coded) -> Self | None:
        """Return None if the chosen model has no seed that lasted through every fold."""
        corpus, model = coded.corpus, coded.results.best
        if model not in coded.seeds:
            return None
        way, each = counting.recommended(coded), measures(corpus.categories, [])
        kappa = np.mean([_kappa(coded.truth, codes, coded.known) for codes in coded.decisions[model]], axis=0)
        codes, summed = (
            counting.agreement(coded, model, one, each) for one in (counting.CODES, counting.PROBABILITIES)
        )
        table = pd.DataFrame({"category": corpus.categories, "given": coded.truth.sum(0), "kappa": kappa})
        table = table.assign(ratio=codes["ratio"], expected_ratio=summed["ratio"])
        learned = coded.results.learned is not False
        enough = learned & (table["given"] >= FEWEST_CODES)
        table["for_texts"], table["for_totals"] = enough & (kappa >= KAPPA), False
        if corpus.grouped:
            table[["icc", "beyond_size"]] = (codes if way == counting.CODES else summed)[
                ["icc", "beyond_size"]
            ]
            many = len(np.unique(coded.groups)) >= FEWEST_GROUPS
            table["for_totals"] = enough & many & (table["beyond_size"] >= ICC)
        if corpus.ratings is not None:
            table = table.assign(**_beside_raters(coded, model))
        return cls(model, way, table, corpus.grouped, learned)

    def sentences(self) -> list[str]:
        if not self.learned:
            return ["No model of this run was shown to be usable as a coder."]
        return [self._on_texts(), *self._on_raters(), *self._on_totals()]

    def _on_texts(self) -> str:
        good = self.table["for_texts"]
        answer = "is usable" if good.all() else "is only partly usable" if good.any() else "is not usable"
        return (
            f"As a coder of single texts, {self.model} {answer}: its kappa with the given codes is "
            f"{self._mean('kappa')}, and {self._passing('for_texts', KAPPA)}."
        )

    def _on_raters(self) -> list[str]:
        table = self.table
        if "raters_kappa" not in table or table["raters_kappa"].isna().all():
            return []
        level = int((table["kappa_with_raters"] >= table["raters_kappa"]).sum())
        return [
            f"The human raters' kappa with each other is {self._mean('raters_kappa')} (Krippendorff's alpha "
            f"{macro(table['alpha'].to_numpy()):.2f}). On the same texts {self.model} has "
            f"{macro(table['kappa_with_raters'].to_numpy()):.2f} with a single rater, and does as well as they do in "
            f"{level} of {counted(len(table), 'category', 'categories')}."
        ]

    def _on_totals(self) -> list[str]:
        table = self.table
        codes, summed = (
            np.nansum(table[key] * table["given"]) / table["given"].sum()
            for key in ("ratio", "expected_ratio")
        )
        sentences = [
            f"It gives {codes:.2f} times as many codes as were given, "
            f"and its probabilities sum to {summed:.2f} times as many."
        ]
        if self.grouped and table["icc"].notna().any():
            plain, beyond = (macro(table[key].to_numpy()) for key in ("icc", "beyond_size"))
            size = (
                f", or {beyond:.2f} beyond what the groups' sizes explain"
                if abs(plain - beyond) >= 0.005
                else ""
            )
            good = table["for_totals"]
            answer = "usable" if good.all() else "only partly usable" if good.any() else "not usable"
            sentences.append(
                f"For totals by group, use its {self.way}, whose ICC is {self._mean('icc')}{size}. They are {answer}: "
                f"the ICC{' beyond size' if size else ''} {self._passing('for_totals', ICC)}."
            )
        return sentences

    def _mean(self, key: str) -> str:
        return f"{macro(self.table[key].to_numpy()):.2f}{' on average' if len(self.table) > 1 else ''}"

    def _passing(self, key: str, level: float) -> str:
        good, names = self.table[key], self.table["category"]
        if len(good) == 1:
            return f"{'reaches' if good.all() else 'is not shown to reach'} the usual {level}"
        opening = f"reaches the usual {level} in"
        if good.all() or not good.any():
            return f"{opening} {'all' if good.all() else 'none of the'} {len(good)} categories"
        if good.mean() > 0.5:
            return f"{opening} {good.sum()} of {len(good)} categories, all but {listed(map(quoted, names[~good]), 4)}"
        return f"{opening} {good.sum()} of {len(good)} categories: {listed(map(quoted, names[good]), 4)}"


def _kappa(first: np.ndarray, second: np.ndarray, known: np.ndarray) -> Floats:
    return rates(outcomes(first, second, known).sum(0))["kappa"]


def _beside_raters(coded: Coded, model: str) -> dict[str, Floats]:
    """Set the model against single raters, as they are set against each other, on the test texts that two coded.

    Agreeing with a majority is easier than agreeing with one person, so the model's own kappa would flatter it.
    """
    corpus, ratings = coded.corpus, coded.corpus.ratings
    assert ratings is not None
    place = np.full(len(corpus.texts), -1)
    place[coded.rows] = np.arange(len(coded.rows))
    shared = (place >= 0) & (np.bincount(ratings.texts) > 1) & np.isfinite(corpus.targets).any(1)
    rows = np.flatnonzero(shared[ratings.texts])
    with_raters = [
        _kappa(ratings.codes[rows], codes[place[ratings.texts[rows]]], ratings.known[rows])
        for codes in coded.decisions[model]
    ]
    found = {
        "kappa_with_raters": np.mean(with_raters, axis=0),
        "raters_kappa": rater_kappa(ratings, shared),
        "alpha": krippendorff(ratings),
    }
    if corpus.grouped:
        panels = rater_agreement(corpus, measures(corpus.categories, []))
        found["raters_icc"] = panels.groupby("scale")["beyond_size"].mean()[corpus.categories].to_numpy()
    return found
