"""A model answers with a class or with a number. Only this file knows what follows from that."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.stats import Metric, Score, score_losses, score_totals
from backthrough.tasks.shared.arrays import Codes, Floats, Indices

MOST_CLASSES = 200


@dataclass(frozen=True)
class Classes:
    """A model's outputs are logits, and a target is a place in `names`. A case's result is whether it was hit."""

    names: list[str]

    trivial: ClassVar[str] = "majority"
    loss_name: ClassVar[str] = "cross-entropy"
    overall: ClassVar[tuple[Metric, ...]] = (Metric("accuracy", "accuracy", higher_is_better=True),)
    at_roots: ClassVar[Metric] = Metric("root_accuracy", "root accuracy", higher_is_better=True)
    results_name: ClassVar[str] = "hits"

    @property
    def outputs(self) -> int:
        return len(self.names)

    def loss(self, outputs: Tensor, columns: Tensor, targets: Tensor) -> Tensor:
        """Average the loss. Each target's outputs are one of the `columns`, along which a softmax is vectorised."""
        places = columns.add(targets, alpha=outputs.shape[1])
        return -outputs.log_softmax(0).reshape(-1).index_select(0, places).mean()

    def results(self, outputs: Tensor, targets: Tensor) -> NDArray[Any]:
        return (outputs.argmax(1) == targets).numpy()

    def pooled(self, results: NDArray[Any]) -> float:
        return float(results.mean())

    def scores(self, results: NDArray[Any]) -> dict[str, float]:
        return {"accuracy": self.pooled(results)}

    def with_blocks(self, results: NDArray[Any], blocks: Indices) -> Score:
        return score_losses(results, blocks)

    def preference(self, outputs: Tensor) -> Tensor:
        """Give the number whose gradient shows what an answer depends on."""
        first, second = outputs.topk(2).values.T
        margin: Tensor = first - second
        return margin

    def columns(self, outputs: Tensor) -> dict[str, Any]:
        chances = outputs.softmax(1).numpy()
        each = {f"p({name})": column for name, column in zip(self.names, chances.T, strict=True)}
        return {"prediction": [self.names[code] for code in chances.argmax(1)], **each}


@dataclass(frozen=True)
class Numbers:
    """Outputs and targets are standardised by the training part's. A case's result is its error, in its units."""

    mean: float
    spread: float

    trivial: ClassVar[str] = "mean"
    loss_name: ClassVar[str] = "scaled squared error"
    overall: ClassVar[tuple[Metric, ...]] = Metric("rmse", "RMSE"), Metric("mae", "MAE")
    at_roots: ClassVar[Metric] = Metric("root_rmse", "root RMSE")
    results_name: ClassVar[str] = "errors"
    outputs: ClassVar[int] = 1

    def scaled(self, values: Floats) -> Floats:
        return (values - self.mean) / self.spread

    def loss(self, outputs: Tensor, columns: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(outputs[0].index_select(0, columns), targets.to(outputs.dtype))

    def results(self, outputs: Tensor, targets: Tensor) -> NDArray[Any]:
        return ((outputs[:, 0].double() - targets) * self.spread).numpy()

    def pooled(self, results: NDArray[Any]) -> float:
        return math.sqrt(np.square(results).mean())

    def scores(self, results: NDArray[Any]) -> dict[str, float]:
        return {"rmse": self.pooled(results), "mae": float(np.abs(results).mean())}

    def with_blocks(self, results: NDArray[Any], blocks: Indices) -> Score:
        totals = np.column_stack([np.square(results), np.ones(len(results))])
        return score_totals(totals, lambda total: math.sqrt(max(total[0], 0) / total[1]), blocks)

    def preference(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def columns(self, outputs: Tensor) -> dict[str, Any]:
        return {"prediction": outputs[:, 0].double().numpy() * self.spread + self.mean}


Answers = Classes | Numbers


def all_scores(answers: Answers, results: NDArray[Any], at_root: Codes) -> dict[str, float]:
    whole = answers.pooled(results[at_root]) if at_root.any() else math.nan
    return answers.scores(results) | {answers.at_roots.key: whole}
