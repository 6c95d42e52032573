"""A task supplies these three classes. Fitting, resuming, judging and reporting are done for it.

`Task`         holds the user's data, read and checked; it deals out folds and draws its own charts
`Fold`         divides the data into training, validation and test parts
`Preparation`  holds what a fold's training part taught besides weights; `predict` has nothing else

A comparison makes `NameTask(data, settings)` and then fits, on each `task.fold(i)`, every baseline,
every cell with every seed, and the blends. The last fold's preparation and models are saved. A `Refit`
then fits the chosen model and the best cell to all the data.

The classes are generic in the task's settings `S`, its network `N` and its description of a batch `B`.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from torch import nn

from backthrough.cells.loading import load_cell
from backthrough.errors import InputError
from backthrough.settings import PredictOptions, UpdateOptions
from backthrough.settings.events import SampleOptions
from backthrough.stats import Metric, Subject
from backthrough.tasks.records import Arrays, Fit, Outcome, Results, Samples, SavedModel, Shapes
from backthrough.training.problem import B, N, Problem, S

if TYPE_CHECKING:
    import pandas as pd

    from backthrough.figures import Section
    from backthrough.flow import Probe
    from backthrough.streaming import Stream, WindowModel
    from backthrough.uses import Sample

CellClass = type[nn.Module]

J = TypeVar("J")  # the job: what a run knows besides its data, such as its widths and its target
P = TypeVar("P")  # a part of a fold, with its targets
M = TypeVar("M")  # a model that is ready to run


@dataclass(frozen=True, kw_only=True)
class Baseline(Generic[J, P, M]):
    """A baseline is a rival that a user would otherwise pick. Each task keeps a list of its own."""

    name: str
    phrase: str
    """These words explain it in the methods paragraph."""
    fit: Callable[[J, P, P], Arrays]
    """Learn from the training part, with any choices made on the validation part. Only the arrays are stored."""
    predictor: Callable[[J, Arrays], M]
    """Make those arrays ready to predict."""
    shapes: Callable[[J], Shapes]
    """Give the shape of each array, as a stored one may be a stranger's."""
    suits: Callable[[J], bool] = lambda job: True
    trivial: bool = False
    """It learns nothing from the inputs. If no model beats such a one, the verdict says so first."""
    exportable: bool = True


@dataclass(frozen=True)
class Preparation(ABC, Generic[S, N]):
    """Scalers, vocabularies and column names lead from a user's file to a model and back.

    The run folder stores the fields as they are annotated: plain values, arrays, and dataclasses of those.
    """

    settings: S
    predict_options: ClassVar[tuple[str, ...]] = ()
    """`predict` takes these of `PredictOptions.task_specific`."""
    baselines: ClassVar[Sequence[Baseline[Any, Any, Any]]] = ()

    @classmethod
    def stored_as(cls, values: Mapping[str, Any]) -> type[Preparation[S, N]]:
        """Name the class of a stored preparation, where a task has several."""
        return cls

    def check(self) -> None:
        """Refuse sizes that no run has, as the folder may be a stranger's. The types have been checked."""

    @property
    def job(self) -> Any:
        """Give what the baselines know of the run."""
        return self

    def baseline(self, name: str) -> Baseline[Any, Any, Any]:
        return {each.name: each for each in self.baselines}[name]

    def has_nothing_to_fit(self, name: str) -> bool:
        return any(each.name == name and not each.shapes(self.job) for each in self.baselines)

    def fitted_shapes(self) -> Shapes:
        """Give the shapes of what is calibrated or blended, which any model's `fitted` may hold."""
        return {"shares": (None,)}

    def shapes_of(self, name: str) -> Shapes:
        """Give the shape of every array that a model's `fitted` may hold."""
        own = [each.shapes(self.job) for each in self.baselines if each.name == name]
        return self.fitted_shapes() | (own[0] if own else {})

    @staticmethod
    def load_cell(spec: str | type) -> CellClass:
        """Turn an entry of `--cells`, or a class, into what `build` takes."""
        return load_cell(spec)

    @abstractmethod
    def build(self, cell: CellClass, hidden: int) -> N:
        """Make a new network. This is also called on the meta device, to count weights."""

    def count_weights(self, model: N) -> int:
        """Count the weights that are made equal across cells, which are all but embeddings."""
        modules = (m for m in model.modules() if not isinstance(m, nn.Embedding))
        return sum(p.numel() for module in modules for p in module.parameters(recurse=False))

    @abstractmethod
    def predict(self, data: object, model: SavedModel[N], options: PredictOptions) -> pd.DataFrame:
        """Predict for a path or an object in memory, with notes for the user in `attrs["notes"]`."""

    def totals(self, predictions: pd.DataFrame) -> pd.DataFrame | None:
        """Sum predictions by group, where the task has such a thing."""
        return None

    def sample(self, data: object, model: SavedModel[N], options: SampleOptions) -> Samples:
        """Continue the sequences in `data`, or start one if that is None."""
        raise InputError("Only a run of events can be sampled.")

    def export(self, model: SavedModel[N]) -> tuple[bytes, list[str]]:
        """Return `model` as a checked ONNX file, and lines that tell the user about it."""
        raise InputError("The models of this kind of run cannot be exported.")

    def stream(self, model: SavedModel[N]) -> Stream:
        """Return a cell as a stream that has reproduced `predict`, with notes on its frame and its output."""
        raise InputError("Only a run of sequences or of a log can be streamed.")

    def for_c(self, model: SavedModel[N]) -> Stream | WindowModel:
        """Return a cell in the form that is written as C."""
        return self.stream(model)

    def refit_to(
        self, data: object, options: UpdateOptions, models: Sequence[SavedModel[N]]
    ) -> Refit[S, N, Any]:
        """Read newer data, for an `update` of `models`."""
        raise InputError("Only a series run of this version can be updated. Compare again on the newer data.")


class Refit(ABC, Generic[S, N, B]):
    """A refit takes judged models on to all the data. Nothing that it gives is scored."""

    preparation: Preparation[S, N]
    """The refitted models predict with this."""
    notes: Sequence[str] = ()
    extent: str
    """These words end "The model was fitted again on"."""

    @abstractmethod
    def training_of(self, judged: N, cell: CellClass, settings: S, epochs: int) -> tuple[Problem[S, N, B], N]:
        """Give the problem and the network to train, for a cell that took `epochs` under `settings`."""

    @abstractmethod
    def fitted(self, judged: SavedModel[N], refitted: SavedModel[N]) -> Arrays:
        """Give a model's new `fitted`. `refitted` has its new network or members."""


class Fold(Problem[S, N, B]):
    """A fold is one division of the data. Only `score_test` reads its test part.

    Its `settings` are resolved: every default that depends on the data has been given its value.
    """

    preparation: Preparation[S, N]
    train: Any
    validation: Any
    """The baselines are given these two parts."""

    def with_settings(self, settings: S) -> Self:
        """Return the same data under a trial's settings, which may differ in the model and its training."""
        fold = copy.copy(self)
        fold.settings, fold.preparation = settings, replace(self.preparation, settings=settings)
        return fold

    def new_model(self, cell: CellClass, hidden: int) -> N:
        """Make a network that is ready to train."""
        model = self.preparation.build(cell, hidden)
        self.start(model)
        return model

    def start(self, model: N) -> None:
        """Give a new network its first weights, such as the base rates of the training part."""

    def fit_baseline(self, name: str) -> Arrays:
        """Fit one of `Task.baselines`, and return its coefficients."""
        return self.preparation.baseline(name).fit(self.preparation.job, self.train, self.validation)

    @abstractmethod
    def validate(self, model: SavedModel[N]) -> Outcome:
        """Score a model on validation data, and add to its `fitted` what is calibrated there."""

    @abstractmethod
    def score_test(self, model: SavedModel[N], validated: Outcome) -> Outcome:
        """Add the test scores to what `validate` returned."""

    def evaluate(self, network: N, *, tested: bool = True) -> Outcome:
        """Validate a trained network, and test it unless it is only a candidate."""
        return self._assess(SavedModel(name="", kind="cell", fitted={}, network=network), tested)

    def baseline(self, name: str, *, tested: bool = True) -> Outcome:
        """Fit and validate a baseline, and test it unless it is only a candidate."""
        return self._assess(SavedModel(name=name, kind="baseline", fitted=self.fit_baseline(name)), tested)

    def _assess(self, model: SavedModel[N], tested: bool) -> Outcome:
        validated = self.validate(model)
        return self.score_test(model, validated) if tested else validated

    @abstractmethod
    def blend(self, members: Sequence[Fit], load: Callable[[Fit], SavedModel[N]]) -> Outcome:
        """Combine two or more fits. Only those of the last fold can be loaded."""

    def informed(self, members: Sequence[Fit]) -> list[Fit]:
        """Leave out the trivial baselines."""
        return [
            fit for fit in members if fit.kind == "cell" or not self.preparation.baseline(fit.name).trivial
        ]

    def probe(self) -> Probe | None:
        """Choose validation cases on which to measure gradient flow."""
        return None

    def sample(self, model: SavedModel[N]) -> Sample | None:
        """Choose validation cases on which to find what a model uses, if they have columns or a history."""
        return None


class FoldRefit(Refit[S, N, B]):
    """Models are fitted anew on a fold that has no test part."""

    extent = "all the data, except a part kept back to check and calibrate"

    def __init__(self, fold: Fold[S, N, B]) -> None:
        self.fold, self.preparation = fold, fold.preparation

    def training_of(self, judged: N, cell: CellClass, settings: S, epochs: int) -> tuple[Problem[S, N, B], N]:
        assert settings.hidden is not None
        fold = self.fold.with_settings(settings)
        return fold, fold.new_model(cell, settings.hidden)

    def fitted(self, judged: SavedModel[N], refitted: SavedModel[N]) -> Arrays:
        if judged.kind == "baseline":
            refitted = replace(refitted, fitted=self.fold.fit_baseline(judged.name))
        return self.fold.validate(refitted).fitted


class Task(ABC, Generic[S, N, B]):
    """A task holds a user's data, ready for a comparison. It must pickle, to reach other processes."""

    preparation_class: type[Preparation[S, N]]

    settings: S
    notes: list[str]
    """These sentences say how the data was read and split, on the screen and in the report."""
    metrics: Sequence[Metric]
    """The first chooses `best` and decides the verdict. It is a loss from 0 up, or a share from 0 to 1."""
    baselines: Sequence[str]
    """`offer` names the baselines that suit the data, and sets the next two."""
    rivals: Sequence[str] = ()
    """Each baseline is explained here, for the methods paragraph."""
    trivial: Sequence[str] = ()

    blends: bool = True
    blends_seeds: bool = False
    """If true, a fold has one blend of all the cells' seeds. Otherwise each seed has a blend of its own."""
    folds: int = 1
    """This many folds have a test part. Unless `refit` is overridden, `fold(folds)` has all the data and none."""
    groundwork_for: str | None = None
    """If `groundwork` serves just one baseline, its time counts as that one's."""
    loss_name: str = "loss"
    """The learning curves call `Fold.validation_loss` by this name."""
    optimiser: str = "AdamW on a one-cycle schedule"
    """The methods paragraph says this of `Fold.optimisers` and `Fold.schedule`."""

    @abstractmethod
    def __init__(self, data: object, settings: S) -> None:
        """Read a path or an object in memory. Every refusal happens here or in `fold(0)`."""

    def offer(self, baselines: Sequence[Baseline[Any, Any, Any]], job: object) -> None:
        offered = [each for each in baselines if each.suits(job)]
        self.baselines = [each.name for each in offered]
        self.rivals = [f"{each.phrase} ({each.name})" for each in offered]
        self.trivial = [each.name for each in offered if each.trivial]

    @staticmethod
    def named_files(data: object, settings: S) -> list[Path]:
        """List the files that the data names. Their content counts as data when a command is repeated."""
        return []

    def groundwork(self, device: str) -> Iterator[tuple[str, float]]:
        """Do slow work that every fit shares. Now and then, yield its name and the share that is done."""
        return iter(())

    @abstractmethod
    def fold(self, index: int) -> Fold[S, N, B]:
        """Prepare a fold, the same every time. The caller keeps it for as long as it needs."""

    def refit(self, judged: Preparation[S, N]) -> Refit[S, N, B]:
        """Offer all the data to the chosen models of the last fold, whose preparation is `judged`."""
        return FoldRefit(self.fold(self.folds))

    @abstractmethod
    def title(self) -> str:
        """Name the job in a line."""

    @abstractmethod
    def methods(self, results: Results[N]) -> str:
        """Describe the data, splits and inputs, and the models that were fitted, for the methods paragraph."""

    def pooling(self) -> str:
        """Say whether one fit's scores pool or average its test cases, and how many those are."""
        return ""

    def sections(self, results: Results[N]) -> list[Section]:
        """Draw the task's own charts and tables. Scores, learning curves and flow are drawn for it."""
        return []

    def subject(self, results: Results[N]) -> Subject:
        """Give the verdict its words for this job."""
        return Subject()

    def findings(self, results: Results[N]) -> list[str]:
        """Compute sentences to show under the verdict. A `Sentence` names the figure that it rests on."""
        return []

    def advice(self) -> list[str]:
        """Name what else is worth trying."""
        return []
