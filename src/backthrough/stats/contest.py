"""What a verdict is made from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from backthrough.stats.scores import Score


@dataclass(frozen=True)
class Metric:
    key: str  # in results.json: "mae"
    label: str  # in a sentence: "MAE"
    unit: str = ""
    higher_is_better: bool = False

    @property
    def heading(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def loss(self, value: float) -> float:
        """`value` turned so that less is better, and undefined is worst."""
        if math.isnan(value):
            return math.inf
        return -value if self.higher_is_better else value


@dataclass(frozen=True, kw_only=True)
class Contender:
    name: str
    kind: str  # "cell", "baseline" or "blend"
    validation: float  # the mean over fits; it alone chooses the best
    scores: Sequence[Score]  # on the test cases, one for each fit; none if they all diverged
    test: Mapping[str, float] = field(default_factory=dict)  # every score by its key, as a mean over fits
    weights: int = 0
    epochs: float = 0  # trained, on average
    diverged: int = 0  # fits
    searched: bool = False  # A search chose its settings, and another search might have chosen others.
    trivial: bool = False  # Such a baseline learns nothing from the inputs.
    seeded: bool = (
        True  # A blend of all the seeds has none of its own, and is judged as the one model that it is.
    )

    @property
    def trained(self) -> bool:
        """Whether a seed has a say in it."""
        return self.kind != "baseline"

    @property
    def repeated(self) -> bool:
        return not self.seeded or sum(math.isfinite(score.value) for score in self.scores) > 1

    @property
    def cost(self) -> tuple[int, float]:
        """The work of training. Unlike seconds, it is the same whenever a run is repeated."""
        return ("baseline", "cell", "blend").index(self.kind), self.weights * max(self.epochs, 1)


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    difference: float  # first less second
    low: float  # the interval and p are after Holm's correction, and NaN if there was no test
    high: float
    p: float
    winner: str | None

    @property
    def tested(self) -> bool:
        return not math.isnan(self.p)
