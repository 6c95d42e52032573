"""A cell has to beat logistic regression on TF-IDF and on sentence embeddings, and two rules that ignore the text."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from backthrough.tasks import Arrays, Baseline, Shapes
from backthrough.tasks.shared.arrays import Floats, Logits
from backthrough.tasks.text.encoder import States
from backthrough.tasks.text.linear import Tfidf, base_rates, fit_linear, linear_logits
from backthrough.tasks.text.network import Inputs

TFIDF, EMBEDDING = LINEAR = ("tfidf", "embedding")
CHANCE, MAJORITY = TRIVIAL = ("chance", "majority")
_TIE_BREAK = 1e-3


class Job(NamedTuple):
    categories: int
    exclusive: bool  # No text has two categories.
    encoded: bool


class Texts(NamedTuple):
    texts: Sequence[str]
    inputs: Inputs | None
    """The cells read these. With an encoder, only the cells and `embedding` are given them for new texts."""
    targets: Floats = np.empty((0, 0))
    """A part of a fold has each text's 0, 1, share of the raters or NaN for each category."""


TextBaseline = Baseline[Job, Texts, Callable[[Texts], Logits]]


def features_of(fitted: Arrays, texts: Texts) -> Any:
    """Give what one of `LINEAR` reads."""
    if "terms" in fitted:
        return Tfidf.restore(fitted).features(texts.texts)
    assert isinstance(texts.inputs, States)
    return texts.inputs.means()


def chance_logits(bias: Logits, count: int, *, exclusive: bool) -> Logits:
    """Guess from the base rates alone, as well as that can be done.

    A little noise lets a threshold pick any share of the texts. Where a text has one class, Gumbel noise draws
    each class as often as it occurs, which gives a higher macro-F1 than always the commonest.
    """
    noise = np.random.default_rng(0).gumbel(size=(count, len(bias)))
    if exclusive:
        shares = special.softmax(special.log_expit(bias) + noise, axis=1) * special.expit(bias).sum()
        return np.asarray(special.logit(shares.clip(1e-6, 1 - 1e-6)), np.float32)
    return np.asarray(bias + _TIE_BREAK * noise, np.float32)


def _fit_tfidf(job: Job, train: Texts, held: Texts) -> Arrays:
    tfidf, features = Tfidf.fit(train.texts)
    return tfidf.arrays() | fit_linear(features, train.targets, tfidf.features(held.texts), held.targets)


def _linear(job: Job, fitted: Arrays) -> Callable[[Texts], Logits]:
    return lambda texts: linear_logits(fitted, features_of(fitted, texts))


def _linear_shapes(job: Job) -> Shapes:
    lists: Shapes = dict.fromkeys(["terms", "grams", "idf"], (None,))
    return lists | {"weights": (None, job.categories), "bias": (job.categories,), "strength": (1,)}


def _constant(name: str, phrase: str, logits: Callable[[Job, Logits, int], Logits]) -> TextBaseline:
    return Baseline(
        name=name,
        phrase=phrase,
        fit=lambda job, train, held: {"bias": base_rates(train.targets)},
        predictor=lambda job, fitted: lambda texts: logits(job, fitted["bias"], len(texts.texts)),
        shapes=lambda job: {"bias": (job.categories,)},
        trivial=True,
    )


BASELINES: list[TextBaseline] = [
    Baseline(
        name=TFIDF,
        phrase="logistic regression on the TF-IDF of words, word pairs and character 3- to 5-grams",
        fit=_fit_tfidf,
        predictor=_linear,
        shapes=_linear_shapes,
    ),
    Baseline(
        name=EMBEDDING,
        phrase="logistic regression on the encoder's embedding of a text",
        fit=lambda job, train, held: fit_linear(
            features_of({}, train), train.targets, features_of({}, held), held.targets
        ),
        predictor=_linear,
        shapes=_linear_shapes,
        suits=lambda job: job.encoded,
    ),
    _constant(
        CHANCE,
        "a guess from the base rates, under the same decision rule",
        lambda job, bias, count: chance_logits(bias, count, exclusive=job.exclusive),
    ),
    _constant(
        MAJORITY, "each category's commoner answer", lambda job, bias, count: np.tile(bias, (count, 1))
    ),
]
