"""The types that `results.json` must have. docs/runs.md says what each key means."""

from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

import msgspec

from backthrough.stats import Metric
from backthrough.tasks import Fit
from backthrough.tasks.records import Kind

# A name becomes a part of a file's name, and "file.py:Class" would be run as a cell.
ModelName = Annotated[str, msgspec.Meta(pattern=r"\A[^/\\:\x00]{1,200}\Z")]


class FitKey(NamedTuple):
    """A key names a fit by its model, its fold and, unless it is a baseline's, its seed."""

    name: ModelName
    fold: int
    seed: int | None

    @classmethod
    def of(cls, fit: Fit) -> "FitKey":
        return cls(fit.name, fit.fold, fit.seed)


class _Model(TypedDict):
    kind: Kind
    test: dict[str, float | None]
    validation: NotRequired[dict[str, float | None]]
    seconds: float
    weights: NotRequired[int]
    interval: NotRequired[tuple[float | None, float | None]]


class _Results(TypedDict):
    title: str
    best: ModelName
    best_cell: ModelName | None
    verdict: str
    findings: list[str]
    advice: list[str]
    notes: list[str]
    models: Annotated[dict[ModelName, _Model], msgspec.Meta(max_length=1000)]
    metrics: Annotated[list[Metric], msgspec.Meta(min_length=1, max_length=100)]
    fits: Annotated[list[FitKey], msgspec.Meta(min_length=1)]
    refits: NotRequired[list[FitKey]]
    handover: NotRequired[str]


def check_results(results: dict[str, Any]) -> None:
    """Raise an error that names the first value of a wrong type or form."""
    msgspec.convert(results, _Results)
