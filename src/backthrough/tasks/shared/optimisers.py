"""Some parts of a network learn at a pace of their own, and a table of embeddings has its own optimiser."""

from collections.abc import Mapping

from torch import Tensor, nn

from backthrough.settings import Settings
from backthrough.training.optimisers import Optimiser, RowAdagrad
from backthrough.training.problem import adamw

WITH_EMBEDDINGS = "AdamW, and Adagrad for the embeddings, on a one-cycle schedule"
FROM_SCRATCH, PRETRAINED = 40, 5  # These multiply the learning rate. Pretrained vectors need only a nudge.


def at_paces(model: nn.Module, paces: Mapping[str, float], settings: Settings) -> list[Optimiser]:
    """Make AdamW, with the learning rate of each named part of `model` multiplied by its pace."""
    parts: dict[float, list[Tensor]] = {}
    for name, weight in model.named_parameters():
        parts.setdefault(paces.get(name.partition(".")[0], 1), []).append(weight)
    return [adamw(weights, settings, pace) for pace, weights in parts.items()]


def with_embeddings(
    model: nn.Module, table: nn.Embedding, settings: Settings, boost: float = FROM_SCRATCH
) -> list[Optimiser]:
    """Give `table` to Adagrad, at `boost` times the learning rate, and the rest of `model` to AdamW."""
    dense = [weight for weight in model.parameters() if weight is not table.weight]
    return [adamw(dense, settings), RowAdagrad(table.weight, boost * settings.learning_rate)]
