"""What a task supplies. Fitting, resuming, judging and reporting are shared.

`Task`         the user's data, read and checked; it deals out folds and draws its own charts
`Fold`         one division into training, validation and test data
`Preparation`  what was learned from a fold's training part besides weights; it is all that
                 `predict` and `export` have

A comparison runs `task = NameTask(data, settings)` and then, for each `task.fold(i)`, every
baseline, every cell with every seed, and a blend for each seed. The last fold's preparation and
models are saved for `predict`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import nn

from backthrough.cells.loading import load_cell
from backthrough.errors import InputError
from backthrough.settings import PredictOptions, Settings
from backthrough.stats import Metric
from backthrough.tasks.records import Arrays, Fit, Outcome, Results, SavedModel, Shapes
from backthrough.training.problem import Problem

if TYPE_CHECKING:
    import pandas as pd

    from backthrough.figures import Section
    from backthrough.flow import Probe


class Preparation(ABC):
    """Scalers, vocabularies, column names: the way from a user's file to a model and back."""

    @abstractmethod
    def save(self) -> tuple[dict[str, Any], Arrays]:
        """Everything but the settings, as JSON values and arrays."""

    @classmethod
    @abstractmethod
    def restore(cls, settings: Any, values: dict[str, Any], arrays: Arrays) -> Self:
        """Undo `save`. The folder may be a stranger's, so check every type, and bound every size."""

    @abstractmethod
    def fitted_shapes(self) -> Shapes:
        """Give the shape of every array that `Outcome.fitted` may hold."""

    @staticmethod
    def load_cell(spec: Any) -> Any:
        """Turn an entry of `--cells`, or a class, into what `build` takes."""
        return load_cell(spec)

    @abstractmethod
    def build(self, cell: Any, hidden: int) -> nn.Module:
        """A new model. It is also built at trial sizes, never run, to match weight counts."""

    def count_weights(self, model: nn.Module) -> int:
        """The weights that are made equal across cells: all but embeddings."""
        modules = (m for m in model.modules() if not isinstance(m, nn.Embedding))
        return sum(p.numel() for module in modules for p in module.parameters(recurse=False))

    @abstractmethod
    def predict(self, data: Any, model: SavedModel, options: PredictOptions) -> pd.DataFrame:
        """Predictions for a path or a DataFrame, with notes for the user in `attrs["notes"]`."""

    def totals(self, predictions: pd.DataFrame) -> pd.DataFrame | None:
        """Predictions summed by group, where the task has such a thing."""
        return None

    def export(self, model: SavedModel) -> tuple[bytes, list[str]]:
        """Return `model` as a checked ONNX file, and lines that tell the user about it."""
        raise InputError("Only the models of a series run can be exported.")


class Fold(Problem):
    """One division of the data. Only `evaluate`, `baseline` and `blend` see its test part."""

    preparation: Preparation
    steps: int = 1
    """The typical length of a sequence, for `--init chrono`."""

    def new_model(self, cell: Any, hidden: int) -> nn.Module:
        """A model ready to train. Override to start from pretrained vectors or base rates."""
        return self.preparation.build(cell, hidden)

    @abstractmethod
    def evaluate(self, model: Any) -> Outcome:
        """Calibrate a trained model on validation data and score it. Runs without gradients."""

    @abstractmethod
    def baseline(self, name: str) -> Outcome:
        """Fit and score one of `Task.baselines`."""

    def blend(self, members: Sequence[Fit]) -> Outcome:
        """Combine one seed's cells, two or more. Called only if `Task.blends`."""
        raise NotImplementedError

    def probe(self) -> Probe | None:
        """Validation cases on which to measure gradient flow and ablation."""
        return None


class Task(ABC):
    """A user's data, ready for a comparison. It must pickle, to reach other processes."""

    preparation_class: ClassVar[type[Preparation]]

    settings: Settings
    notes: list[str]
    """How the data was read and split, in sentences, for the screen and the report."""
    metrics: Sequence[Metric]
    """The scores for the results table. The first chooses `best` and decides the verdict.

    That one is a loss from 0 up, or if higher is better, a share from 0 to 1.
    """
    baselines: Sequence[str]
    blends: bool = False
    folds: int = 1
    """The number of folds that have a test part."""
    refits: bool = False
    """Whether `fold(folds)` exists too: all data, no test part, one seed, for `predict`."""
    loss_name: str = "loss"
    """What `Fold.validation_loss` measures, for the learning curves."""
    optimiser: str = "AdamW on a one-cycle schedule"
    """What `Fold.optimizers` and `Fold.schedule` do, for the methods paragraph."""

    @abstractmethod
    def __init__(self, data: Any, settings: Any) -> None:
        """Read a path or an object in memory. Every refusal happens here or in `fold(0)`."""

    @abstractmethod
    def fold(self, index: int) -> Fold:
        """Prepare a fold, the same every time. The caller keeps it for as long as it needs."""

    @abstractmethod
    def title(self) -> str:
        """The job in a line, such as "T (degC), 12 h ahead from 120 h"."""

    @abstractmethod
    def methods(self) -> str:
        """Data, splits, model and baselines, as sentences for the report's methods paragraph."""

    def sections(self, results: Results) -> list[Section]:
        """The task's own charts and tables. Scores, learning curves and flow are drawn for it."""
        return []

    def findings(self, results: Results) -> list[str]:
        """Computed sentences to show under the verdict."""
        return []
