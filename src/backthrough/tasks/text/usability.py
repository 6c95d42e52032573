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
from backthrough.wording import Sentence, counted, is_plain, listed, quoted

# These are conventions. Kappa above 0.6 is usually called substantial, and the paper accepts an ICC of 0.7.
KAPPA, ICC = 0.6, 0.7
FEWEST_CODES = 10  # A kappa from fewer is too unsure to pass.
FEWEST_GROUPS = 10
MOST_NAMED = 3
TABLE = "usability"


@dataclass(frozen=True)
class Usability:
    model: str
    way: str  # Totals should be counted in this way.
    table: pd.DataFrame  # It has a row for each category.
    grouped: bool

    @classmethod
    def of(cls, coded: Coded) -> Self | None:
        """Return None if the chosen model has no seed that lasted through every fold."""
        corpus, model = coded.corpus, coded.results.best
        if model not in coded.seeds:
            return None
        way, each = counting.recommended(coded), measures(corpus.categories, [])
        kappa = np.mean([_kappa(coded.truth, codes, coded.known) for codes in coded.decisions[model]], axis=0)
        codes = counting.agreement(coded, model, counting.CODES, each)
        table = pd.DataFrame(
            {
                "category": corpus.categories,
                "given": coded.truth.sum(0),
                "kappa": kappa,
                "ratio": codes["ratio"],
            }
        )
        learned = coded.results.learned is not False
        enough = learned & (table["given"] >= FEWEST_CODES)
        table["for_texts"], table["for_totals"] = enough & (kappa >= KAPPA), False
        if corpus.grouped:
            chosen = codes if way == counting.CODES else counting.agreement(coded, model, way, each)
            table[["icc", "beyond_size"]] = chosen[["icc", "beyond_size"]]
            many = len(np.unique(coded.groups)) >= FEWEST_GROUPS
            table["for_totals"] = enough & many & (table["beyond_size"] >= ICC)
        if corpus.ratings is not None:
            table = table.assign(**_beside_raters(coded, model))
        return cls(model, way, table, corpus.grouped)

    def use(self) -> Sentence:
        """Open the verdict, which must not recommend a model for more than it is usable for."""
        texts, totals = self.table["for_texts"], self.table["for_totals"]
        if texts.all():
            words = "Use {}"
        elif 0 < texts.sum() <= MOST_NAMED and all(map(is_plain, names := self.table["category"][texts])):
            words = "Use {} only for " + listed(map(quoted, names)).replace("{", "{{").replace("}", "}}")
        elif texts.any():
            words = f"Use {{}} for only {texts.sum()} of the {len(texts)} categories"
        elif totals.any():
            words = f"Use {{}} only for totals by group, in {_share(totals)}"
        else:
            words = "Keep coding by hand, as even {} cannot yet replace a coder"
        return Sentence(words, TABLE)

    def sentences(self) -> list[str]:
        return [
            Sentence(each, TABLE) for each in (self._on_texts(), self._on_raters(), self._on_totals()) if each
        ]

    def _on_texts(self) -> str:
        good = self.table["for_texts"]
        return (
            f"As a coder of single texts, {self.model} is {self._usable(good)}. Its kappa with the given codes is "
            f"{self._mean('kappa')}, where {KAPPA} is the usual bar."
        )

    def _on_raters(self) -> str:
        table = self.table
        if "raters_kappa" not in table or table["raters_kappa"].isna().all():
            return ""
        return (
            f"The human raters' kappa with each other is {self._mean('raters_kappa')}. On the same texts "
            f"{self.model} has {self._mean('kappa_with_raters')} with a single rater, and does as well as they do in "
            f"{_share(table['kappa_with_raters'] >= table['raters_kappa'])}."
        )

    def _on_totals(self) -> str:
        if not self.grouped or self.table["beyond_size"].isna().all():
            return ""
        good = self.table["for_totals"]
        how = f" Count them from its {self.way}." * bool(good.any())
        return (
            f"Its totals by group are {self._usable(good)}.{how} Their ICC beyond size is "
            f"{self._mean('beyond_size')}, where {ICC} is the usual bar."
        )

    def _mean(self, key: str) -> str:
        return f"{macro(self.table[key].to_numpy()):.2f}{' on average' if len(self.table) > 1 else ''}"

    def _usable(self, good: "pd.Series[bool]") -> str:
        if good.all() or not good.any():
            return "usable" if good.all() else "not shown to be usable"
        most = good.mean() > 0.5
        names = listed(map(quoted, self.table["category"][~good if most else good]), 4)
        return f"usable for all categories but {names}" if most else f"usable only for {names}"


def _share(good: "pd.Series[bool]") -> str:
    return f"{good.sum()} of {counted(len(good), 'category', 'categories')}"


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
