"""Every model's codes for the test texts, gathered over the folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from backthrough.tasks import Fit, Results
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.text.corpus import Corpus
from backthrough.tasks.text.network import Network


@dataclass(frozen=True)
class Coded:
    corpus: Corpus
    tests: Sequence[Indices]  # each fold's test texts
    results: Results[Network]
    rows: Indices  # all of those, fold after fold
    decisions: dict[str, list[Codes]]  # for `rows`, by model and seed; a seed that ever diverged is left out

    @classmethod
    def gather(cls, corpus: Corpus, tests: Sequence[Indices], results: Results[Network]) -> Self:
        decisions = {}
        for name in results.names:
            by_seed: dict[int | None, list[Codes]] = {}
            for fit in results.of(name):
                by_seed.setdefault(fit.seed, []).append(array(fit, "decisions"))
            if whole := [np.concatenate(folds) for folds in by_seed.values() if len(folds) == len(tests)]:
                decisions[name] = whole
        return cls(corpus, tests, results, np.concatenate(tests), decisions)

    @property
    def truth(self) -> Codes:
        return self.corpus.codes[self.rows]

    @property
    def groups(self) -> Indices:
        return self.corpus.groups[self.rows]

    def truth_of(self, fit: Fit) -> Codes:
        return self.corpus.codes[self.tests[fit.fold]]


def array(fit: Fit, name: str) -> np.ndarray:
    assert fit.outcome is not None
    return fit.outcome.arrays[name]
