"""What a cell has to beat: TF-IDF with logistic regression, and each category's commoner answer."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from backthrough.tasks import Arrays
from backthrough.tasks.shared.arrays import Codes, Logits
from backthrough.tasks.shared.classification import base_logits, macro, ranking
from backthrough.tasks.text.tokens import split

TFIDF, MAJORITY = BASELINES = ("tfidf", "majority")

_MOST_TERMS = 100_000
_STRENGTHS = (1.0, 4.0, 16.0)  # scikit-learn's C


def fit_tfidf(texts: Sequence[str], codes: Codes, held_texts: Sequence[str], held_codes: Codes) -> Arrays:
    """Words and pairs of words, with the penalty eased for as long as the held-out texts rank better."""
    counts = Counter(term for text in texts for term in dict.fromkeys(_terms(text)))
    terms = [term for term, count in counts.most_common(_MOST_TERMS) if count > 1] or [""]
    vectorizer = _vectorizer(terms)
    features, held = vectorizer.fit_transform(texts), vectorizer.transform(held_texts)

    best: Arrays = {}
    highest = -1.0
    for strength in _STRENGTHS:
        fitted = _regress(features, codes, strength)
        precision = macro(ranking(held_codes, held @ fitted["weights"] + fitted["bias"])["average_precision"])
        if precision <= highest:
            break
        best, highest = fitted, precision
    return best | {"terms": np.frombuffer(json.dumps(terms).encode(), np.uint8), "idf": vectorizer.idf_}


def baseline_logits(fitted: Arrays, texts: Sequence[str]) -> Logits:
    if "terms" not in fitted or not texts:
        return np.tile(fitted["bias"], (len(texts), 1))
    vectorizer = _vectorizer(json.loads(fitted["terms"].tobytes()))
    vectorizer.idf_ = fitted["idf"]
    return np.asarray(vectorizer.transform(texts) @ fitted["weights"] + fitted["bias"], np.float32)


def _terms(text: str) -> list[str]:
    (words,) = split([text], None)
    return words + [" ".join(pair) for pair in itertools.pairwise(words)]


def _vectorizer(terms: list[str]) -> Any:
    return TfidfVectorizer(analyzer=_terms, vocabulary=terms, sublinear_tf=True)


def _regress(features: Any, codes: Codes, strength: float) -> Arrays:
    weights, bias = np.zeros((features.shape[1], codes.shape[1]), np.float32), base_logits(codes)
    for category in np.flatnonzero(codes.any(0) & ~codes.all(0)):
        model = LogisticRegression(C=strength, solver="liblinear", dual=True, tol=0.1, random_state=0)
        model.fit(features, codes[:, category])
        weights[:, category], bias[category] = model.coef_[0], model.intercept_[0]
    return {"weights": weights, "bias": bias}
