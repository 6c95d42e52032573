"""Logistic regression on TF-IDF or on sentence embeddings is fitted here, for all the categories at once."""

import itertools
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import optimize, sparse, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

from backthrough.tasks import Arrays
from backthrough.tasks.shared.arrays import Floats, Logits
from backthrough.tasks.shared.words.splitting import split
from backthrough.training.repeatable import one_thread

_MOST_TERMS = 100_000  # of words and pairs, and as many of characters
_GRAMS = 3, 4, 5
_LONGEST_WORD = 40  # Only so many of its characters give n-grams.
_STRENGTHS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)  # These are scikit-learn's C.
_CONSTANT = 0.1  # The intercept's feature is about as large as an embedding's numbers.


def base_rates(targets: Floats) -> Logits:
    """Give each category's log odds among the known codes, with Jeffreys' half added to both counts."""
    shares = (np.nansum(targets, 0) + 0.5) / (np.isfinite(targets).sum(0) + 1)
    return np.asarray(special.logit(shares), np.float32)


@dataclass(frozen=True)
class Tfidf:
    """Words and pairs of words are one block of features, and character n-grams within words are another."""

    terms: list[str]
    grams: list[str]
    idf: Floats

    @classmethod
    def fit(cls, texts: Sequence[str]) -> tuple[Self, Any]:
        """Keep what comes in two or more texts. The texts' features come back too."""
        words = list(split(texts, None))
        terms = _commonest(term for text in words for term in dict.fromkeys(_terms(text)))
        spread = Counter(word for text in words for word in dict.fromkeys(text))
        grams = _commonest(gram for word, count in spread.items() for gram in _grams(word) * min(count, 2))
        counts = _counts(words, terms, grams)
        fitted = cls(terms, grams, TfidfTransformer().fit(counts).idf_)
        return fitted, fitted._weighed(counts)

    @classmethod
    def restore(cls, fitted: Arrays) -> Self:
        terms, grams = (json.loads(fitted[name].tobytes()) for name in ("terms", "grams"))
        return cls(terms, grams, fitted["idf"])

    def arrays(self) -> Arrays:
        lists = {"terms": self.terms, "grams": self.grams}
        return {key: np.frombuffer(json.dumps(each).encode(), np.uint8) for key, each in lists.items()} | {
            "idf": self.idf
        }

    def features(self, texts: Sequence[str]) -> Any:
        return self._weighed(_counts(list(split(texts, None)), self.terms, self.grams))

    def _weighed(self, counts: Any) -> Any:
        """Scale each block to length 1, so that the many n-grams do not drown the words."""
        blocks = []
        for part in (slice(len(self.terms)), slice(len(self.terms), None))[: 1 + bool(self.grams)]:
            weigher = TfidfTransformer(sublinear_tf=True)
            weigher.idf_ = self.idf[part]
            blocks.append(weigher.transform(counts[:, part]))
        return sparse.hstack(blocks, "csr")


def _commonest(items: Iterable[str]) -> list[str]:
    return [item for item, count in Counter(items).most_common(_MOST_TERMS) if count > 1] or [""]


def _terms(words: list[str]) -> list[str]:
    return words + [" ".join(pair) for pair in itertools.pairwise(words)]


def _grams(word: str) -> list[str]:
    padded = f" {word[:_LONGEST_WORD]} "
    return [padded[at : at + size] for size in _GRAMS for at in range(len(padded) - size + 1)]


def _counts(texts: Sequence[list[str]], terms: list[str], grams: list[str]) -> Any:
    """Count terms and then n-grams. Those of a word are found once, however often it comes."""
    words = list(dict.fromkeys(itertools.chain.from_iterable(texts)))
    within = _tally(texts, words, list) @ _tally(words, grams, _grams)
    return sparse.hstack([_tally(texts, terms, _terms), within], "csr")


def _tally(rows: Sequence[Any], columns: list[str], parts: Callable[[Any], list[str]]) -> Any:
    numbers = {name: at for at, name in enumerate(columns)}
    found = [[numbers[part] for part in parts(row) if part in numbers] for row in rows]
    indices = np.fromiter(itertools.chain.from_iterable(found), np.int32)
    starts = np.cumsum([0, *map(len, found)])
    counts = sparse.csr_matrix((np.ones(len(indices)), indices, starts), (len(rows), len(columns)))
    counts.sum_duplicates()
    return counts


def fit_linear(features: Any, targets: Floats, held: Any, held_targets: Floats) -> Arrays:
    """Regress, with the penalty eased for as long as the cross-entropy of the held-out texts falls."""
    best: Arrays = {}
    lowest = np.inf
    for strength in _STRENGTHS:
        fitted = regress(features, targets, strength)
        logits = linear_logits(fitted, held)
        if (loss := np.nansum(np.logaddexp(0, logits) - held_targets * logits)) >= lowest:
            break
        best, lowest = fitted, loss
    return best


def regress(features: Any, targets: Floats, strength: float) -> Arrays:
    """Fit a logistic regression for each category. A text counts for each answer by its share of the raters."""
    solve = _regress_sparse if sparse.issparse(features) else _regress_dense
    weights, bias = (each.astype(np.float32) for each in solve(features, targets, strength))
    return {"weights": weights, "bias": bias, "strength": np.array([strength])}


def _regress_sparse(features: Any, targets: Floats, strength: float) -> tuple[Logits, Logits]:
    weights, bias = np.zeros((features.shape[1], targets.shape[1]), np.float32), base_rates(targets)
    # liblinear penalises the intercept as it does a weight, and less so if the constant feature is larger.
    model = LogisticRegression(
        C=strength, solver="liblinear", dual=True, tol=0.1, intercept_scaling=2, random_state=0
    )
    for category, share in enumerate(targets.T):
        yes, no = np.flatnonzero(share > 0), np.flatnonzero(share < 1)
        if not (len(yes) and len(no)):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            if np.isin(share, (0, 1)).all():
                model.fit(features, share > 0)
            else:
                answers = np.arange(len(yes) + len(no)) < len(yes)
                model.fit(features[np.append(yes, no)], answers, np.append(share[yes], 1 - share[no]))
        weights[:, category], bias[category] = model.coef_[0], model.intercept_[0]
    return weights, bias


def _regress_dense(features: Logits, targets: Floats, strength: float) -> tuple[Floats, Floats]:
    """Minimise scikit-learn's objective for all the categories at once, so that the features are read once a step."""
    mean, known, shares = features.mean(0), np.isfinite(targets), np.nan_to_num(targets).astype(np.float32)
    x = np.column_stack([features - mean, np.full(len(features), _CONSTANT, features.dtype)])
    start = np.vstack([np.zeros((len(mean), targets.shape[1])), base_rates(targets) / _CONSTANT])
    # On this scale the loss curves about as much in a rare category as in a common one.
    scale = (1 / strength + shares.var(0) * len(x) * _CONSTANT**2) ** -0.5

    def loss(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(start.shape) * scale
        z = x @ weights.astype(x.dtype)
        errors = np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z))) - shares * z
        slope = (x.T @ ((special.expit(z) - shares) * known)).astype(np.float64)
        slope[:-1] += weights[:-1] / strength
        value = (errors * known).sum(dtype=np.float64) + np.square(weights[:-1]).sum() / (2 * strength)
        return value, (slope * scale).ravel()

    with one_thread():
        found = optimize.minimize(
            loss, (start / scale).ravel(), method="L-BFGS-B", jac=True, options={"ftol": 1e-7}
        )
    weights = found.x.reshape(start.shape) * scale
    return weights[:-1], _CONSTANT * weights[-1] - mean @ weights[:-1]


def linear_logits(fitted: Arrays, features: Any) -> Logits:
    return np.asarray(features @ fitted["weights"] + fitted["bias"], np.float32)
