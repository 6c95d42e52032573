"""A case has a class, a number or several codes. Only this file knows what follows from that.

A model's *outputs* are logits, or a number in standard units. Its *answers* are what is scored and blended: the
probabilities of the classes, the number in the data's units, or the logits of the codes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from backthrough.stats import Metric, Score, score_losses, score_totals
from backthrough.stats.wording import SCORES
from backthrough.tasks import Arrays, Results
from backthrough.tasks.shared import classification
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.blending import blended, choose_shares, fit_blend, log_loss
from backthrough.tasks.shared.thresholds import Rule
from backthrough.wording import Sentence

MOST_CLASSES = 200
MOST_BLENDED = 20_000_000  # Every fit would have to store more probabilities than this, so there is no blend.
_MOST_RANKED = 10_000_000  # With more probabilities than this, the AUROC is that of evenly spaced cases.

Answers = NDArray[Any]


class Truth(NamedTuple):
    values: NDArray[Any]
    """Each case has the place of its class, its number, or its codes."""
    blocks: Indices
    known: Codes | None = None
    """Only these codes were given."""
    shares: Floats | None = None
    """This share of the raters gave each code, or else it is NaN."""

    def take(self, cases: Indices) -> "Truth":
        return Truth._make(None if each is None else each[cases] for each in self)


class Target(ABC):
    metrics: ClassVar[tuple[Metric, ...]]
    """The first decides the verdict."""
    loss_name: ClassVar[str] = "cross-entropy"

    def calibrate(self, truth: Truth, answers: Answers) -> Arrays:
        """Set thresholds or intervals on validation cases."""
        return {}

    @abstractmethod
    def scores(self, truth: Truth, answers: Answers, fitted: Arrays) -> dict[str, float]:
        """Give every score by its key."""

    @abstractmethod
    def tested(self, truth: Truth, answers: Answers, fitted: Arrays) -> tuple[Score, Arrays]:
        """Give the first metric for the paired tests, and what the charts need of each case."""

    @abstractmethod
    def fit_blend(self, truth: Truth, members: Answers) -> Arrays:
        """Weigh the answers of some models, which lie along the first axis."""

    def blended(self, fitted: Arrays, members: Sequence[Answers] | Answers) -> Answers:
        return np.asarray(np.tensordot(fitted["shares"], members, 1))

    def kept(self, answers: Answers) -> Answers:
        """Give what a fit stores of its answers."""
        return answers

    def findings(self, results: Results[Any]) -> list[str]:
        return []


@dataclass(frozen=True)
class Classes(Target):
    names: list[str]

    metrics = tuple(classification.METRICS[key] for key in ("accuracy", "macro_f1", "auroc", "kappa"))

    @property
    def outputs(self) -> int:
        return len(self.names)

    def answers(self, outputs: NDArray[Any]) -> Answers:
        return np.asarray(special.softmax(outputs.astype(np.float64), 1))

    def predicted(self, answers: Answers) -> Indices:
        return np.asarray(answers.argmax(1))

    def pooled(self, truth: NDArray[Any], predicted: NDArray[Any]) -> float:
        """Give the first metric of some cases."""
        return float(np.mean(truth == predicted))

    def scores(self, truth: Truth, answers: Answers, fitted: Arrays) -> dict[str, float]:
        has, called = (np.arange(self.outputs) == each[:, None] for each in (truth.values, answers.argmax(1)))
        accuracy, chance = self.pooled(truth.values, answers.argmax(1)), has.mean(0) @ called.mean(0)
        some = slice(None, None, -(-has.size // _MOST_RANKED))
        return {
            "accuracy": accuracy,
            "macro_f1": classification.macro_f1(classification.outcomes(has, called).sum(0)),
            "auroc": classification.macro(classification.ranking(has[some], answers[some])["auroc"]),
            "kappa": float(classification.ratio(accuracy - chance, 1 - chance)),
        }

    def tested(self, truth: Truth, answers: Answers, fitted: Arrays) -> tuple[Score, Arrays]:
        predicted, off = answers.argmax(1).astype(np.int16), 1 - self._of_truth(truth, answers)
        arrays = {"predicted": predicted, "missed": off.astype(np.float32)}
        return score_losses(predicted == truth.values, truth.blocks), arrays

    def columns(self, answers: Answers, fitted: Arrays) -> dict[str, Any]:
        each = {f"p({name})": column for name, column in zip(self.names, answers.T, strict=True)}
        return {"prediction": np.array(self.names)[answers.argmax(1)], **each}

    def fit_blend(self, truth: Truth, members: Answers) -> Arrays:
        return {"shares": choose_shares(self._of_truth(truth, members), truth.blocks, log_loss)}

    def kept(self, answers: Answers) -> Answers:
        return answers[: None if answers.size <= MOST_BLENDED else 0].astype(np.float32)

    def _of_truth(self, truth: Truth, answers: Answers) -> Floats:
        return np.asarray(answers[..., np.arange(len(truth.values)), truth.values.astype(np.intp)])


@dataclass(frozen=True)
class Numbers(Target):
    mean: float
    spread: float
    """With `mean`, this gives the standard units of the training part."""
    interval: float = 0.9

    metrics = Metric("rmse", "RMSE"), Metric("mae", "MAE"), Metric("r2", "R²", higher_is_better=True)
    loss_name = "scaled squared error"
    outputs: ClassVar[int] = 1

    def scaled(self, values: Floats) -> Floats:
        return (values - self.mean) / self.spread

    def answers(self, outputs: NDArray[Any]) -> Answers:
        return self.mean + self.spread * outputs.astype(np.float64)

    def predicted(self, answers: Answers) -> Floats:
        return answers[:, 0]

    def pooled(self, truth: NDArray[Any], predicted: NDArray[Any]) -> float:
        return math.sqrt(np.square(truth - predicted).mean())

    def calibrate(self, truth: Truth, answers: Answers) -> Arrays:
        """Find what to add to a prediction for each end of its interval, by split conformal ranks of the residuals.

        The cases of a block err together, so K blocks must also hold a share of interval · (K + 1) / K, each weighing
        the same. Too few cases or blocks cannot hold their share, and then there is no interval.
        """
        order = np.argsort(residuals := truth.values - answers[:, 0])
        _, block, sizes = np.unique(truth.blocks[order], return_inverse=True, return_counts=True)
        count, blocks = len(order), len(sizes)
        beyond = count - math.ceil((count + 1) * (1 + self.interval) / 2 - 1e-9)
        tail = (blocks - self.interval * (blocks + 1)) / 2 + 1e-9
        if min(beyond, tail) < 0:
            return {"interval": np.full(2, np.nan)}
        low, high = (
            min(beyond, int((each.cumsum() <= tail).sum()))
            for each in (1 / sizes[block], 1 / sizes[block[::-1]])
        )
        return {"interval": residuals[order[[low, -1 - high]]]}

    def scores(self, truth: Truth, answers: Answers, fitted: Arrays) -> dict[str, float]:
        residuals, (low, high) = truth.values - answers[:, 0], fitted["interval"]
        squared = float(np.mean(residuals**2))
        return {
            "rmse": math.sqrt(squared),
            "mae": float(np.abs(residuals).mean()),
            "r2": float(1 - classification.ratio(squared, truth.values.var())),
            "coverage": math.nan
            if np.isnan(low)
            else float(np.mean((low <= residuals) & (residuals <= high))),
        }

    def tested(self, truth: Truth, answers: Answers, fitted: Arrays) -> tuple[Score, Arrays]:
        residuals = truth.values - answers[:, 0]
        totals = np.column_stack([residuals**2, np.ones(len(residuals))])
        score = score_totals(totals, lambda total: math.sqrt(max(total[0], 0) / total[1]), truth.blocks)
        return score, {"predicted": answers[:, 0], "missed": np.abs(residuals).astype(np.float32)}

    def columns(self, answers: Answers, fitted: Arrays) -> dict[str, Any]:
        ends = (
            zip(("low", "high"), (answers + fitted["interval"]).T, strict=True)
            if "interval" in fitted
            else ()
        )
        return {"prediction": answers[:, 0], **dict(ends)}

    def fit_blend(self, truth: Truth, members: Answers) -> Arrays:
        return {"shares": choose_shares(members[..., 0] - truth.values, truth.blocks, np.square)}

    def findings(self, results: Results[Any]) -> list[str]:
        held = np.mean([fit.outcome.test["coverage"] for fit in results.of(results.best) if fit.outcome])
        if math.isnan(held):
            cases, blocks = (
                math.ceil((more + self.interval) / (1 - self.interval) - 1e-9) for more in (1, 0)
            )
            return [
                f"A {self.interval:.0%} interval takes {cases} validation cases, from {blocks} separate sequences or "
                "groups. There were fewer, so `low` and `high` may be blank."
            ]
        return [
            Sentence(
                f"The {self.interval:.0%} intervals of {results.best} held {held:.0%} of the test values.",
                SCORES,
            )
        ]


@dataclass(frozen=True)
class Categories(Target):
    """A case may have any of several codes, which a `rule` decides."""

    rule: Rule

    metrics = tuple(classification.METRICS.values())

    def calibrate(self, truth: Truth, answers: Answers) -> Arrays:
        """Set the run's thresholds, and those that `predict` offers."""
        aims = {"f1": Rule(self.rule.choice), "prevalence": Rule(self.rule.choice, threshold="prevalence")}
        found = {
            rule: rule.thresholds(truth.values, answers, truth.known) for rule in {self.rule, *aims.values()}
        }
        return {"thresholds": found[self.rule]} | {
            f"thresholds_{aim}": found[rule] for aim, rule in aims.items()
        }

    def scores(self, truth: Truth, answers: Answers, fitted: Arrays) -> dict[str, float]:
        codes, decisions = truth.values, self.rule.decide(answers, fitted["thresholds"])
        scores = classification.summary(codes, decisions, self.rule.probabilities(answers), truth.known)
        if self.rule.choice == "one":  # Accuracy is then the share of cases in the right class.
            whole = np.ones(len(codes), bool) if truth.known is None else truth.known.all(1)
            scores["accuracy"] = float(
                classification.ratio((codes == decisions).all(1)[whole].sum(), whole.sum())
            )
        return scores

    def tested(self, truth: Truth, answers: Answers, fitted: Arrays) -> tuple[Score, Arrays]:
        decisions = self.rule.decide(answers, fitted["thresholds"])
        matched = Rule(self.rule.choice, threshold="prevalence").decide(
            answers, fitted["thresholds_prevalence"]
        )
        counts = classification.outcomes(truth.values, decisions, truth.known)
        arrays = {"decisions": decisions, "matched": matched, "thresholds": fitted["thresholds"]}
        return score_totals(counts, classification.macro_f1, truth.blocks), arrays

    def fit_blend(self, truth: Truth, members: Answers) -> Arrays:
        assert truth.shares is not None
        return {"blend": fit_blend(truth.shares, list(members), np.isfinite(truth.shares))}

    def blended(self, fitted: Arrays, members: Sequence[Answers] | Answers) -> Answers:
        return blended(fitted["blend"], list(members))
