"""Every model's codes for the test texts, gathered over the folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from backthrough.tasks import Fit, Results
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text.corpus import Corpus
from backthrough.tasks.text.network import TextNetwork


@dataclass(frozen=True)
class Coded:
    corpus: Corpus
    tests: Sequence[Indices]  # These are each fold's test texts.
    results: Results[TextNetwork]
    rule: Rule
    rows: Indices  # These are all the test texts, fold after fold.
    seeds: dict[str, list[list[Fit]]]
    """A model has a fit of each fold for each seed that never diverged. The seed that is handed over is first."""

    @classmethod
    def gather(
        cls, corpus: Corpus, tests: Sequence[Indices], results: Results[TextNetwork], rule: Rule
    ) -> Self:
        seeds = {}
        for name in results.names:
            by_seed: dict[int | None, list[Fit]] = {}
            for fit in results.of(name):
                by_seed.setdefault(fit.seed, []).append(fit)
            if whole := [folds for folds in by_seed.values() if len(folds) == len(tests)]:
                seeds[name] = sorted(whole, key=lambda folds: folds[0].seed != results.seed)
        return cls(corpus, tests, results, rule, np.concatenate(tests), seeds)

    @cached_property
    def decisions(self) -> dict[str, list[Codes]]:
        """Give the codes for `rows`, by model and seed."""
        return {name: self.joined(name, "decisions") for name in self.seeds}

    def joined(self, name: str, key: str) -> list[np.ndarray]:
        """Join one of a model's arrays over the folds, for each seed."""
        return [np.concatenate([array(fit, key) for fit in folds]) for folds in self.seeds[name]]

    def probabilities(self, name: str) -> list[Floats]:
        return [self.rule.probabilities(logits) for logits in self.joined(name, "test")]

    @property
    def truth(self) -> Codes:
        return self.corpus.codes[self.rows]

    @property
    def known(self) -> Codes:
        return self.corpus.known[self.rows]

    @property
    def groups(self) -> Indices:
        return self.corpus.groups[self.rows]

    def truth_of(self, fit: Fit) -> Codes:
        return self.corpus.codes[self.tests[fit.fold]]

    def known_of(self, fit: Fit) -> Codes:
        return self.corpus.known[self.tests[fit.fold]]


def first_seed(coded: Coded) -> str:
    """Say which seed of the chosen model a table shows, if it has several."""
    seeds = coded.seeds[coded.results.best]
    return f", with seed {seeds[0][0].seed}" if len(seeds) > 1 else ""


def pooled(coded: Coded) -> str:
    """Say how a table's rates were taken over folds and seeds."""
    folds = "pool the test texts of all folds" if len(coded.tests) > 1 else "are of the test texts"
    several = any(len(seeds) > 1 for seeds in coded.seeds.values())
    return f"Rates {folds}{', with counts averaged over seeds' if several else ''}."


def array(fit: Fit, name: str) -> np.ndarray:
    assert fit.outcome is not None
    return fit.outcome.arrays[name]
