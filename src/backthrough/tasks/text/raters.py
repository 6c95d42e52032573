"""Several people may have coded a text. The models learn from them all, and are scored against one truth."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from backthrough.errors import InputError
from backthrough.tables.lookup import match_column
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.classification import ratio, sum_by
from backthrough.wording import listed, quoted

RULES = {
    "majority": "the majority's code counted as right, and in a tie that of a rater drawn by lot",
    "agreed": "the code was left out of the scores",
    "any": "a code counted if any of them gave it",
    "all": "a code counted only if all of them gave it",
    "first": "the first coding counted as right",
}


class Consensus(NamedTuple):
    codes: Codes
    known: Codes
    targets: Floats  # The models learn these shares. An unknown one is NaN.


@dataclass(frozen=True)
class Ratings:
    """Each row is one rater's coding of one text. Every text has at least one."""

    texts: Indices
    raters: list[str]
    codes: Codes
    known: Codes

    @property
    def names(self) -> list[str]:
        return sorted(set(self.raters))

    def votes(self) -> tuple[Indices, Indices]:
        """Count the raters who gave each text each code, and those who answered at all."""
        return sum_by(self.codes, self.texts), sum_by(self.known, self.texts)

    def truth(self, rule: str, words: Sequence[str]) -> Consensus:
        """Settle each text's codes by `--truth`. The lots for ties are drawn from its `words`."""
        yes, asked = self.votes()
        known, shares = asked > 0, ratio(yes, asked)
        if rule in ("any", "all"):
            codes = yes > 0 if rule == "any" else known & (yes == asked)
            return Consensus(codes, known, np.where(known, codes, np.nan))
        if rule == "agreed":
            return Consensus(shares == 1, (shares == 0) | (shares == 1), shares)
        if rule == "majority":
            pairs = zip(self.texts, self.raters, strict=True)
            lots = np.array(
                [hashlib.sha256(f"{rater} {words[text]}".encode()).hexdigest() for text, rater in pairs]
            )
            if (
                self.codes.sum(1) <= 1
            ).all() and self.known.all():  # The commonest class is then the majority's.
                classes = np.column_stack([self.codes, ~self.codes.any(1)])
                support = sum_by(classes, self.texts)[self.texts][classes]
                return Consensus(self._earliest(np.lexsort([lots, -support])), known, shares)
            return Consensus(
                np.where(shares == 0.5, self._earliest(np.argsort(lots)), shares > 0.5), known, shares
            )
        if rule == "first":
            return Consensus(self._earliest(np.arange(len(self.texts))), known, shares)
        own = (np.array(self.raters) == self._rater(rule))[:, None]
        return Consensus(
            sum_by(self.codes & own, self.texts) > 0, sum_by(self.known & own, self.texts) > 0, shares
        )

    def _earliest(self, order: Indices) -> Codes:
        """Take each text's code from the first coding in `order` that has an answer."""
        codes = np.zeros((self.texts.max() + 1, self.codes.shape[1]), bool)
        for category in range(codes.shape[1]):
            rows = order[self.known[order, category]]
            texts, first = np.unique(self.texts[rows], return_index=True)
            codes[texts, category] = self.codes[rows[first], category]
        return codes

    def _rater(self, typed: str) -> str:
        if len(found := match_column(self.names, typed)) != 1:
            raise InputError(
                f"--truth must be {', '.join(RULES)} or one of the raters, not {quoted(typed)}. "
                f"They are {listed(map(quoted, self.names))}."
            )
        return found[0]


def describe_truth(rule: str) -> str:
    return (
        f"Where raters differed, {RULES[rule]}"
        if rule in RULES
        else f"The codes of {quoted(rule)} counted as right"
    )
