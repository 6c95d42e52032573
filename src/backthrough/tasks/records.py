"""The plain data that passes between a task and the rest of a comparison."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal

from numpy.typing import NDArray

from backthrough.stats import Score
from backthrough.training.history import History
from backthrough.training.problem import N

if TYPE_CHECKING:
    import pandas as pd

Arrays = dict[str, NDArray[Any]]
"""Numeric or boolean arrays, as safetensors stores them."""

Shapes = dict[str, tuple[int | None, ...]]
"""The shape that each array must have. None allows any length on an axis."""

Kind = Literal["cell", "baseline", "blend"]


def check_shapes(arrays: Arrays, shapes: Shapes) -> None:
    """Refuse a stored array of an unknown name or a wrong shape, which could broadcast to any size."""
    for name, array in arrays.items():
        wanted = shapes[name]
        if array.ndim != len(wanted) or any(
            w not in (n, None) for n, w in zip(array.shape, wanted, strict=True)
        ):
            raise ValueError(f"{name} has the shape {array.shape}, and not {wanted}")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one model did on one fold. An undefined score is NaN."""

    validation: dict[str, float]
    """Scores by key. The task's first metric must be here: it chooses `best`."""
    test: dict[str, float] = field(default_factory=dict)
    """Scores by key; empty on a fold that has no test part."""
    score: Score | None = None
    """The first metric on the test part, from `stats.score_*`, for the paired tests.

    Every model of a fold has the same cases and blocks. The caller fills in `Score.fold`.
    """
    arrays: Arrays = field(default_factory=dict)
    """Whatever the task wants back for its charts and blends, such as predictions."""
    fitted: Arrays = field(default_factory=dict)
    """What `predict` needs besides a network's weights: thresholds, a baseline's coefficients."""
    members: tuple[tuple[str, int | None], ...] = ()
    """A blend names the fits that it uses by model and seed. If it names none, it uses all that it was given."""


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One model, fitted on one fold with one seed. A baseline has no seed."""

    name: str
    kind: Kind
    fold: int
    seed: int | None
    outcome: Outcome | None
    """`None` if training diverged."""
    seconds: float = 0.0
    hidden: int | None = None
    weights: int | None = None
    history: History = field(default_factory=History)
    flow: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """A cell was trained with these resolved values. The run's own stand in for any that are missing."""


def typical(fits: Sequence[Fit]) -> Fit:
    """Choose the fit of a cell whose best epoch is the median. Its curve is drawn, and its ending is told."""
    return sorted(fits, key=lambda fit: fit.history.best_epoch or 0)[(len(fits) - 1) // 2]


@dataclass(frozen=True, kw_only=True)
class SavedModel(Generic[N]):
    """A model predicts from these alone, whether it was just fitted or is read from the run folder."""

    name: str
    kind: Kind
    fitted: Arrays
    seed: int | None = None
    network: N | None = None
    """A cell's model, in evaluation mode."""
    members: tuple["SavedModel[N]", ...] = ()
    """A blend is made of these, in the order of `Outcome.members`."""
    refitted: bool = False
    """The model was fitted again on all the data after it was judged, and has a preparation of its own."""

    def blended(self, answers: Iterable[Any]) -> Any:
        """Weigh the answers of a blend's members. Any other model gives one answer, which is its own."""
        shares = self.fitted["shares"].tolist() if self.members else [1.0]
        return sum(each * share for each, share in zip(answers, shares, strict=True))


@dataclass(frozen=True)
class Samples:
    """A model made these sequences up."""

    table: "pd.DataFrame"
    """Notes for the user are in `attrs["notes"]`."""
    as_midi: Callable[[], list[bytes]] | None = None
    """If the samples are music, this gives a file for each."""


@dataclass(frozen=True, kw_only=True)
class Results(Generic[N]):
    """A finished comparison, as a task needs it to draw its own part of the report."""

    fits: tuple[Fit, ...]
    """Those with a test score: neither diverged nor on a fold without a test part."""
    best: str
    load: Callable[[str], SavedModel[N]]
    best_cell: str | None = None
    """On validation data, as `best` is; `None` if every cell diverged."""
    learned: bool | None = None
    """This is `Verdict.learned`."""
    seed: int | None = None
    """`predict` takes this seed of `best`."""

    @property
    def names(self) -> list[str]:
        """The models' names: cells, then the blend, then baselines."""
        return list(dict.fromkeys(fit.name for fit in self.fits))

    @property
    def cells(self) -> list[str]:
        return list(dict.fromkeys(fit.name for fit in self.fits if fit.kind == "cell"))

    @property
    def blended(self) -> list[str]:
        """Name the models that any blend uses. There are none if no blend was fitted."""
        return list(
            dict.fromkeys(name for fit in self.fits if fit.outcome for name, _ in fit.outcome.members)
        )

    def typical(self, cell: str) -> Fit:
        return typical(self.of(cell))

    def of(self, name: str) -> list[Fit]:
        """One model's fits, by fold and then by seed."""
        return [fit for fit in self.fits if fit.name == name]
